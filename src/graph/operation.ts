/** What a pending node computes. Everything that users call is composed from these. */
import type { Layout } from '../core/layout.ts';
import type { Shape } from '../core/shape.ts';
import { ELEMENTWISE, type ElementwiseOp } from '../ops/elementwise.ts';
import type { Window } from '../ops/window.ts';
import type { ReduceOp, Step } from './step.ts';

/** The axis that indices pick from, as the user sees it. */
export interface Indexed {
  readonly shape: Shape;
  readonly axis: number;
}

type Attributes =
  /** Its values exist. */
  | { readonly kind: 'stored' }
  /** `Node.value` at every point. */
  | { readonly kind: 'scalar' }
  | { readonly kind: 'position'; readonly layout: Layout }
  /** Inputs broadcast to the node's shape. */
  | { readonly kind: 'elementwise'; readonly op: ElementwiseOp }
  | { readonly kind: 'reshape' }
  | { readonly kind: 'broadcast' }
  | { readonly kind: 'permute'; readonly axes: readonly number[] }
  | { readonly kind: 'slice'; readonly starts: readonly number[]; readonly steps: readonly number[] }
  /** Each input is a block of the result, with its first corner at its entry of `corners`. */
  | { readonly kind: 'assemble'; readonly corners: readonly (readonly number[])[] }
  /** The reduced axes stay, with size 1. */
  | { readonly kind: 'reduce'; readonly op: ReduceOp; readonly axes: readonly number[] }
  /** Both inputs have rank 2 or more, and their batch axes broadcast. */
  | { readonly kind: 'matmul' }
  | { readonly kind: 'conv'; readonly window: Window; readonly groups: number }
  | { readonly kind: 'pool'; readonly op: 'max' | 'sum'; readonly window: Window }
  /** Indices that were computed to be in range are not `checked`, so nothing has to read them back. */
  | { readonly kind: 'take'; readonly axis: number; readonly checked: Indexed | false }
  /** Positions along the last axis. */
  | { readonly kind: 'topK'; readonly largest: boolean }
  /** A step that was planned elsewhere. It is a whole graph, over stored inputs and then scalars. */
  | { readonly kind: 'step'; readonly step: Step };

/** `code` spells the attributes as numbers, so that plans are found by comparing numbers alone. */
export type Operation = Attributes & { readonly code: readonly number[] };

const wordCodes = new Map<string, number>();

/** A small number that stands for a word from a bounded set. */
export function codeOfWord(word: string): number {
  let code = wordCodes.get(word);
  if (code === undefined) {
    code = wordCodes.size + 1;
    wordCodes.set(word, code);
  }
  return code;
}

function spell(value: unknown, code: number[]): void {
  if (typeof value === 'string') code.push(codeOfWord(value));
  else if (typeof value !== 'object' || value === null) code.push(Number(value));
  else if (Array.isArray(value)) for (const item of [value.length, ...value]) spell(item, code);
  else for (const item of Object.values(value)) spell(item, code);
}

export function operation(attributes: Attributes): Operation {
  const code: number[] = [];
  spell(attributes, code);
  return Object.assign(attributes, { code });
}

let stepsGiven = 0;

export function stepOperation(step: Step): Operation {
  return { kind: 'step', step, code: [codeOfWord('step'), ++stepsGiven] };
}

export const STORED: Operation = operation({ kind: 'stored' });
export const SCALAR: Operation = operation({ kind: 'scalar' });
export const RESHAPE: Operation = operation({ kind: 'reshape' });
export const BROADCAST: Operation = operation({ kind: 'broadcast' });
export const MATMUL: Operation = operation({ kind: 'matmul' });

export const ELEMENTWISE_OPERATIONS = Object.fromEntries(
  Object.keys(ELEMENTWISE).map((op) => [op, operation({ kind: 'elementwise', op: op as ElementwiseOp })]),
) as Readonly<Record<ElementwiseOp, Operation>>;

/** A view only renumbers the elements of its input. */
export function isView({ kind }: Operation): boolean {
  return kind === 'reshape' || kind === 'broadcast' || kind === 'permute' || kind === 'slice';
}
