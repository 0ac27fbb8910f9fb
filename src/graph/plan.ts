/** A plan is the steps that compute one structure of graph. Buffers are named by the positions of their nodes. */
import { BYTES } from '../core/dtype.ts';
import { sizeOf } from '../core/shape.ts';
import { findAttentions, repaysFusing } from './attention.ts';
import { cropForPools } from './crop.ts';
import { Fuser, type Fusion, type Group } from './fuse.ts';
import { bufferOwner, type Lowered, lower, stepInputOf } from './lower.ts';
import type { Indexed } from './operation.ts';
import { operandsOf, type Precision, type Step } from './step.ts';
import type { Sketch } from './trace.ts';

export interface PlannedStep extends Lowered {
  readonly output: number;
  /** The users' names for what it computes. */
  readonly ops: readonly string[];
  readonly pin: string | undefined;
  /** A `take` whose indices have to be checked against this axis before it runs. */
  readonly indexed: Indexed | undefined;
  /** For a part of a step. Neighbours that work on the same part have the same object. */
  readonly share?: { readonly index: number; readonly ways: number };
}

/** The bytes from `start` to `end` in each row of a buffer, whose rows are `pitch` bytes long. */
export interface Region {
  readonly pitch: number;
  readonly start: number;
  readonly end: number;
}

/** A buffer that holds a region of another: a slice that is taken from it, or else a piece that goes into it. */
export interface Part {
  readonly whole: number;
  readonly region: Region;
  readonly isSlice: boolean;
}

export interface Plan {
  /** In an order that they can run in. */
  readonly steps: readonly PlannedStep[];
  /** Stored nodes. */
  readonly leaves: readonly number[];
  /** Nodes that end up computed, each with the node whose buffer it takes. */
  readonly results: readonly { readonly node: number; readonly buffer: number }[];
  /** Per node: the bytes of its values, and how many steps and results use its buffer. */
  readonly bytes: readonly number[];
  readonly readers: readonly number[];
  readonly sketches: readonly Sketch[];
  /** Where steps were cut: by buffer, and these are numbered on from the nodes. */
  readonly parts?: ReadonlyMap<number, Part>;
  /** Its slices take turns in a device's memory, so none is worth keeping. */
  readonly isTiled?: boolean;
}

function membersOf({ members, attention }: Fusion): number[] {
  return attention ? [...members, ...attention.scores.members] : members;
}

function namesOf({ node, fusions }: Group, sketches: readonly Sketch[]): string[] {
  const members = new Set([node, ...fusions.flatMap(membersOf)]);
  const ordered = [...members].sort((a, b) => a - b).map((member) => sketches[member]);
  const plain = ({ operation }: Sketch): string => ('op' in operation ? operation.op : operation.kind);
  const names = ordered.map((sketch) => sketch.label ?? plain(sketch)).filter((name) => name !== '');
  return names.length > 0 ? names : ordered.map(plain);
}

function bytesOf({ shape, dtype }: Sketch): number {
  return sizeOf(shape) * BYTES[dtype];
}

/** What the step says of reuse and sparsity gives way to what has been seen of the inputs here. */
function planOfStep(given: Step, sketches: readonly Sketch[]): Plan {
  const output = sketches.length - 1;
  const [inputs, scalars] = [[0, given.inputs.length], [given.inputs.length]].map((span) =>
    sketches[output].inputs.slice(...span),
  );
  const operands = operandsOf(given);
  const step = { ...given, inputs: inputs.map((node, input) => stepInputOf(sketches[node], operands.includes(input))) };
  return {
    steps: [{ step, inputs, scalars, operands, output, ops: [step.kind], pin: undefined, indexed: undefined }],
    leaves: inputs,
    results: [{ node: output, buffer: output }],
    bytes: sketches.map(bytesOf),
    readers: sketches.map(() => 1),
    sketches,
  };
}

/** Whether an attention's scores fuse with their product shows only afterwards. Those that do not are taken apart. */
function* fuse(sketches: readonly Sketch[]): Generator<void, { fuser: Fuser; groups: Group[] }> {
  const attentions = findAttentions(sketches);
  for (;;) {
    const fuser = new Fuser(sketches, attentions);
    const groups: Group[] = [];
    for (let node = sketches.length - 1; node >= 0; node--) {
      const group = fuser.visit(node);
      if (group) groups.push(group);
      yield;
    }
    const failed = groups
      .flatMap(({ fusions }) => fusions)
      .filter((each) => each.attention && !repaysFusing(each, sketches));
    if (failed.length === 0) return { fuser, groups };
    for (const { anchor } of failed) attentions.delete(anchor as number);
  }
}

/** Yields between nodes, so that the caller can give the event loop turns while a large graph is planned. */
export function* makePlan(traced: readonly Sketch[], precision: Precision): Generator<void, Plan> {
  const { operation: last } = traced[traced.length - 1];
  if (last.kind === 'step') return planOfStep(last.step, traced);
  const sketches = cropForPools(traced);
  const { fuser, groups } = yield* fuse(sketches);
  const steps: PlannedStep[] = [];
  const readers = sketches.map(() => 0);
  for (const group of groups.reverse()) {
    const { operation } = sketches[group.node];
    const lowered = lower(group, sketches, precision);
    const indexed = (operation.kind === 'take' && operation.checked) || undefined;
    steps.push({ ...lowered, output: group.node, ops: namesOf(group, sketches), pin: group.pin, indexed });
    for (const input of lowered.inputs) readers[input]++;
    yield;
  }
  const positions = [...sketches.keys()];
  const isStored = (node: number): boolean => sketches[node].operation.kind === 'stored';
  const results = positions
    .filter((node) => (isStored(node) ? sketches[node].isRoot : fuser.buffered[node] && fuser.kept[node]))
    .map((node) => ({ node, buffer: bufferOwner(sketches, node) }));
  for (const { buffer } of results) readers[buffer]++;
  return { steps, leaves: positions.filter(isStored), results, bytes: sketches.map(bytesOf), readers, sketches };
}
