/**
 * Some fast methods are only right for finite numbers. They raise a flag when they meet another, and a plain method,
 * launched after them, does the work again if it finds the flag raised.
 */
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';

/** Makes a generator's kernel do nothing while its `guard`, if it has one, is not raised. */
export function guarded<Spec extends { readonly guard?: Memory }>(
  generate: (builder: Builder, spec: Spec) => void,
): (builder: Builder, spec: Spec) => void {
  return (builder, spec) => {
    const runs = spec.guard ? builder.load(spec.guard, 0).ne(0) : builder.constant('bool', 1);
    builder.branch(runs, () => generate(builder, spec));
  };
}
