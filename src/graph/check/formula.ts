/** Checks that a formula is well typed, and reads only within its step's buffers. */
import { type DType, isFloat, isHalf } from '../../core/dtype.ts';
import { ArgumentError } from '../../core/errors.ts';
import { type Layout, reachOf } from '../../core/layout.ts';
import { type Shape, sizeOf } from '../../core/shape.ts';
import { ELEMENTWISE, type Elementwise, type ElementwiseOp } from '../../ops/elementwise.ts';
import type { Formula, ReduceOp, Step, StepInput, Term, View } from '../step.ts';

/** Keeps every product of a size and a stride that passes the checks exact in a double. */
const MAX_POINTS = 2 ** 44;

export function invalid(fault: string): ArgumentError {
  return new ArgumentError(`the step is not valid: ${fault}`);
}

export function demand(holds: boolean, fault: string): asserts holds {
  if (!holds) throw invalid(fault);
}

/** Kernels count on the planner's habit of giving no stride to an axis of size 1. */
export function checkLayout(layout: Layout, domain: Shape, least: number, greatest: number): void {
  demand(layout.strides.length === domain.length, 'a layout needs one stride per axis');
  demand(
    domain.every((size, axis) => size > 1 || layout.strides[axis] === 0),
    'an axis of size 1 has a stride',
  );
  const [low, high] = reachOf(layout, domain);
  demand(low >= least && high <= greatest, 'a layout reaches outside its buffer');
}

function isWellTyped(op: ElementwiseOp, args: readonly DType[], result: DType): boolean {
  const { rule, formula }: Elementwise = ELEMENTWISE[op];
  const areAll = (dtype: DType, from = 0): boolean => args.slice(from).every((arg) => arg === dtype);
  if (args.length !== formula.length) return false;
  switch (rule) {
    case 'same':
      return areAll(result);
    case 'number':
      return areAll(result) && result !== 'bool';
    case 'float':
      return areAll(result) && isFloat(result);
    case 'compare':
      return areAll(args[0]) && result === 'bool';
    case 'logic':
      return areAll('bool') && result === 'bool';
    case 'own':
      if (op === 'cast') return args[0] !== result;
      return op === 'where' ? args[0] === 'bool' && areAll(result, 1) : areAll('i32') && result === 'f32';
  }
}

function reduces(op: ReduceOp, from: DType, to: DType): boolean {
  if (op === 'sum') return from === to && ['f32', 'f64', 'i32'].includes(to);
  return to === (op.startsWith('arg') ? 'i32' : from);
}

/** What a formula may hold besides loads, positions, scalars and elementwise maths. */
interface Context {
  /** The dtypes that its one anchor may have. */
  readonly anchor?: readonly DType[];
  readonly mayReduce?: boolean;
}

/** Gathers how one step uses its inputs and scalars, over all of its formulas. */
export class Uses {
  readonly scalarTypes: DType[] = [];
  readonly #step: Step;
  readonly #inputs = new Set<number>();

  constructor(step: Step) {
    this.#step = step;
  }

  input(input: number): StepInput {
    demand(input < this.#step.inputs.length, `there is no input ${input}`);
    this.#inputs.add(input);
    return this.#step.inputs[input];
  }

  view(view: View, domain: Shape): DType {
    const { dtype, length } = this.input(view.input);
    checkLayout(view, domain, 0, length - 1);
    return dtype;
  }

  formula(formula: Formula, domain: Shape, context: Context = {}): void {
    demand(sizeOf(domain) <= MAX_POINTS, 'its domain is too large');
    const read = new Set([formula.length - 1]);
    formula.forEach((term, position) => {
      const args = 'args' in term ? term.args : [];
      for (const arg of args) {
        demand(arg < position, 'a term refers to one that is not before it');
        read.add(arg);
      }
      const types = args.map((arg) => formula[arg].dtype);
      demand(this.#fits(term, types, domain, context), `term ${position} has the wrong operands, dtype or place`);
    });
    demand(read.size === formula.length, 'a term is never used');
    demand(formula[formula.length - 1].dtype === this.#step.output.dtype, 'its result is not of the output’s dtype');
    const anchors = formula.filter(({ kind }) => kind === 'anchor').length;
    demand(anchors === (context.anchor ? 1 : 0), 'an epilogue needs exactly one anchor');
  }

  checkAllUsed(): void {
    demand(this.#inputs.size === this.#step.inputs.length, 'an input is never used');
    demand(this.scalarTypes.filter(Boolean).length === this.#step.scalarCount, 'a scalar is never used');
  }

  #fits(term: Term, args: readonly DType[], domain: Shape, { anchor, mayReduce = false }: Context): boolean {
    switch (term.kind) {
      case 'load':
        return this.view(term, domain) === term.dtype;
      case 'position':
        checkLayout(term, domain, -MAX_POINTS, MAX_POINTS);
        return term.dtype === 'i32';
      case 'scalar':
        this.scalarTypes[term.slot] ??= term.dtype;
        return term.slot < this.#step.scalarCount && this.scalarTypes[term.slot] === term.dtype && !isHalf(term.dtype);
      case 'apply':
        return isWellTyped(term.op, args, term.dtype);
      case 'anchor':
        return anchor?.includes(term.dtype) ?? false;
      case 'reduce':
        return mayReduce && reduces(term.op, args[0], term.dtype);
    }
  }
}
