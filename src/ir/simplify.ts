import { blocksOf, type Instruction, type Opcode, operandsOf } from './kernel.ts';
import { type Value, Variable } from './value.ts';

const ON_CONSTANTS: Partial<Record<Opcode, (a: number, b: number) => number>> = {
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  div: (a, b) => Math.trunc(a / b),
  rem: (a, b) => a % b,
  min: Math.min,
  max: Math.max,
  eq: (a, b) => Number(a === b),
  ne: (a, b) => Number(a !== b),
  lt: (a, b) => Number(a < b),
  le: (a, b) => Number(a <= b),
  gt: (a, b) => Number(a > b),
  ge: (a, b) => Number(a >= b),
};

/** Folds index arithmetic, so that one generator serves sizes that are constants and sizes that are arguments. */
export function foldIndex(op: Opcode, a: Value, b: Value): Value | number | undefined {
  if (a.constant !== undefined && b.constant !== undefined) return ON_CONSTANTS[op]?.(a.constant, b.constant);
  if (op === 'mul' && (a.constant === 0 || b.constant === 0)) return 0;
  if (op === 'rem' && b.constant === 1) return 0;
  const identity = op === 'add' || op === 'sub' ? 0 : op === 'mul' || op === 'div' ? 1 : Number.NaN;
  const kept = b.constant === identity ? a : a.constant === identity && (op === 'add' || op === 'mul') ? b : undefined;
  // A variable may change later, so its present value has to be computed into a register of its own.
  return kept instanceof Variable ? undefined : kept;
}

/** Removes instructions whose results nobody reads. Readers follow writers, so one backward pass finds them all. */
export function dropUnused(block: Instruction[], used: Set<number> = new Set()): void {
  const kept: Instruction[] = [];
  for (const instruction of block.toReversed()) {
    if ('result' in instruction && !used.has(instruction.result.id)) continue;
    for (const nested of blocksOf(instruction)) dropUnused(nested, used);
    for (const operand of operandsOf(instruction)) used.add(operand.id);
    if (instruction.kind === 'assign') used.add(instruction.variable.id);
    kept.push(instruction);
  }
  block.length = 0;
  for (let position = kept.length - 1; position >= 0; position--) block.push(kept[position]);
}
