/** Finds softmax(scores) × values in a graph, and says where running it as one step is the faster way. */
import { contiguous, type Layout } from '../core/layout.ts';
import { roundUp, type Shape, sameShape, sizeOf } from '../core/shape.ts';
import type { Fusion } from './fuse.ts';
import type { Mapping } from './mapping.ts';
import { MAX_HEAD_WIDTH, MIN_QUERIES } from './step.ts';
import type { Sketch } from './trace.ts';

/** Kernels copy the keys once for some queries and transpose the queries once for all keys, so neither may be few. */
const MAX_KEYS_PER_QUERY = 8;
const MIN_KEYS_PER_DEPTH = 0.5;
/** Kernels round the queries up to `MIN_QUERIES` or more. That waste is bounded, except where launches cost more. */
const MAX_PADDING = 1.15;
const FEW_SCORES = 2 ** 14;
/** Wider heads are mostly arithmetic. Once there are many scores, plain products do that faster on tensor cores. */
const WIDE_HEADS = { depthPlusWidth: 128, mostScores: 2 ** 21 };

export interface Attention {
  /** The nodes between the scores and the last product. Nothing else reads them. */
  readonly softmax: readonly number[];
  readonly scores: number;
}

/** Matches e × (1 / Σe) or e / Σe along the last axis, where e = exp(x − max x). */
function softmaxAt(sketches: readonly Sketch[], weights: number): Attention | undefined {
  const lastAxis = [sketches[weights].shape.length - 1];
  const softmax: number[] = [];
  const inputsOf = (node: number | undefined, op: string): readonly (number | undefined)[] => {
    if (node === undefined) return [];
    const { operation, inputs } = sketches[node];
    if (!('op' in operation) || operation.op !== op || operation.kind === 'pool') return [];
    if (operation.kind === 'reduce' && !sameShape(operation.axes, lastAxis)) return [];
    softmax.push(node);
    return inputs;
  };
  const [scaled, share] = inputsOf(weights, 'mul');
  const [raised, total] = scaled === undefined ? inputsOf(weights, 'div') : [scaled, ...inputsOf(share, 'reciprocal')];
  const [scores, peak] = inputsOf(inputsOf(raised, 'exp')[0], 'sub');
  const matches = scores !== undefined && inputsOf(total, 'sum')[0] === raised && inputsOf(peak, 'max')[0] === scores;
  return matches ? { softmax, scores } : undefined;
}

/** By last product. Where the scores come from is left to fusion. */
export function findAttentions(sketches: readonly Sketch[]): Map<number, Attention> {
  const found = new Map<number, Attention>();
  const readers = sketches.map((): number[] => []);
  for (const [node, { inputs }] of sketches.entries()) for (const input of inputs) readers[input].push(node);
  for (const [node, { operation, inputs, shape, dtype, pin }] of sketches.entries()) {
    if (operation.kind !== 'matmul' || dtype !== 'f32' || inputs[0] === inputs[1]) continue;
    const attention = softmaxAt(sketches, inputs[0]);
    if (!attention || !sameShape(sketches[inputs[0]].shape.slice(0, -1), shape.slice(0, -1))) continue;
    const isPrivate = (member: number): boolean => {
      const { isRoot, wanted, pin: own } = sketches[member];
      const isInside = (reader: number): boolean =>
        reader === node ? member !== inputs[1] : attention.softmax.includes(reader);
      return !isRoot && !wanted && (own ?? pin) === pin && readers[member].every(isInside);
    };
    if (attention.softmax.every(isPrivate)) found.set(node, attention);
  }
  return found;
}

/** Where each element of a node goes in `domain`, if `mapping` only reorders its axes. */
export function targetOf(mapping: Mapping, shape: Shape, domain: Shape): Layout | undefined {
  const whole = contiguous(domain).strides;
  const places = mapping.map(({ strides }) => strides.findIndex((stride) => stride !== 0));
  const isKept = (size: number, axis: number): boolean =>
    size === 1 || (domain[places[axis]] === size && mapping[axis].strides[places[axis]] === 1);
  if (sizeOf(domain) !== sizeOf(shape) || !shape.every(isKept)) return undefined;
  return { strides: places.map((place) => whole[place] ?? 0), offset: 0 };
}

/** Whether the scores of a fused attention turned out to come from a product, of sizes that its kernels are good at. */
export function repaysFusing({ attention, operands }: Fusion, sketches: readonly Sketch[]): boolean {
  if (attention?.scores.anchor === undefined) return false;
  const { anchor, members, result } = attention.scores;
  const { shape, dtype, inputs } = sketches[anchor];
  if (dtype !== 'f32' || !sameShape(shape, result.frame.domain)) return false;
  if (members.some((member) => [member, ...sketches[member].inputs].some((node) => sketches[node].dtype === 'f64')))
    return false;
  const [queries, depth] = sketches[inputs[0]].shape.slice(-2);
  const [, width] = operands[0].frame.domain.slice(-2);
  const [keys, widest] = [shape[shape.length - 1], Math.max(depth, width)];
  return (
    queries >= MIN_QUERIES &&
    widest <= MAX_HEAD_WIDTH &&
    (depth + width <= WIDE_HEADS.depthPlusWidth || sizeOf(shape) <= WIDE_HEADS.mostScores) &&
    keys >= MIN_KEYS_PER_DEPTH * widest &&
    keys <= MAX_KEYS_PER_QUERY * queries &&
    (sizeOf(shape) <= FEW_SCORES || roundUp(queries, MIN_QUERIES) <= MAX_PADDING * queries)
  );
}
