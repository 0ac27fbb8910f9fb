import type { Step } from '../../graph/step.ts';

/** The Neural Engine computes in f16, which only f16 tensors and `precision: 'fast'` allow. */
export function allowsHalves(step: Step): boolean {
  const dtypes = [step.output, ...step.inputs].map(({ dtype }) => dtype);
  const isFast = 'precision' in step && step.precision === 'fast';
  return dtypes.every((dtype) => dtype === 'f16' || (isFast && dtype === 'f32'));
}
