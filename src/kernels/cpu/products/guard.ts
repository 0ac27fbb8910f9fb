/**
 * Some fast methods are only right for finite numbers. They raise a flag when they meet another, and a plain method,
 * launched after them, does the work again if it finds the flag raised.
 */
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { type BufferSlot, launchOf } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import type { SumType } from './product.ts';
import type { Workspace } from './workspace.ts';

type Launches = (flag: BufferSlot) => Launch[];

export function withFallback(fast: Launches, plain: Launches, workspace: Workspace, target: CpuTarget): Launch[] {
  const flag = workspace.scratch('i32', 1);
  const lower = (builder: Builder, memory: Memory): void => builder.store(memory, 0, builder.constant('i32', 0));
  const lowering = launchOf(lower, flag, { name: 'lower_flag', dialect: target, groups: [1], threads: 1 });
  return [lowering, ...fast(flag), ...plain(flag)];
}

/** Makes a generator's kernel do nothing while its `guard`, if it has one, is not raised. */
export function guarded<Spec extends { readonly guard?: Memory }>(
  generate: (builder: Builder, spec: Spec) => void,
): (builder: Builder, spec: Spec) => void {
  return (builder, spec) => {
    const runs = spec.guard ? builder.load(spec.guard, 0).ne(0) : builder.constant('bool', 1);
    builder.branch(runs, () => generate(builder, spec));
  };
}

/** Sums x × 0, which is NaN exactly when some x is not finite. */
export class FiniteCheck {
  readonly #sum: Variable;

  /** `memory` gives the type, which is a float. */
  constructor(builder: Builder, memory: Memory, lanes: number) {
    this.#sum = builder.variable(builder.constant(memory.element as SumType, 0, lanes));
  }

  include(value: Value): void {
    this.#sum.set(value.fma(0, this.#sum));
  }

  report(flag: Memory): void {
    const { builder } = this.#sum;
    builder.branch(this.#sum.isNaN().anyLane(), () => builder.store(flag, 0, builder.constant('i32', 1)));
  }
}
