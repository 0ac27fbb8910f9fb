/** Rough costs in processor cycles. They only size tasks and rank schedules; what users see is measured. */
import { BYTES, isHalf } from '../../core/dtype.ts';
import type { Formula, Term } from '../../graph/step.ts';
import { ELEMENTWISE } from '../../ops/elementwise.ts';
import { MAX_SHUFFLED_STRIDE } from './access.ts';

const INSTRUCTIONS_PER_CYCLE = 2;
/** What one core draws from the outer caches. */
export const BYTES_PER_CYCLE = 12;

/** Instructions that load or store one vector at this stride. */
export function accessCost(stride: number, lanes: number): number {
  if (Math.abs(stride) <= 1) return 1;
  return stride > 0 && stride <= MAX_SHUFFLED_STRIDE ? 2 * stride : 3 * lanes;
}

/** Instructions per vector of a term, leaving out its arguments. */
export function termCost(term: Term, axis: number, lanes: number): number {
  const rounding = isHalf(term.dtype) ? 3 : 0;
  if (term.kind === 'apply') return ELEMENTWISE[term.op].cost + rounding;
  if (term.kind === 'load') return accessCost(term.strides[axis], lanes) + rounding;
  return term.kind === 'scalar' ? 0 : 2;
}

export function formulaCost(formula: Formula, axis: number, lanes: number): number {
  return formula.reduce((sum, term) => sum + termCost(term, axis, lanes), 0);
}

/** Cycles per point of the domain, with vectors along `axis`. */
export function cyclesPerPoint(formula: Formula, axis: number, lanes: number, storedBytes = 0): number {
  const bytes = formula.reduce((sum, term) => sum + (term.kind === 'load' ? BYTES[term.dtype] : 0), storedBytes);
  return formulaCost(formula, axis, lanes) / lanes / INSTRUCTIONS_PER_CYCLE + bytes / BYTES_PER_CYCLE;
}
