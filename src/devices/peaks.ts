import * as v from 'valibot';
import { amount, list, positive } from '../core/schema.ts';

/** The form of those of a device's figures that do not depend on the way to it. */
export const PEAKS = v.object({
  flopsPerSecond: v.object({
    f32: positive,
    f64: v.optional(positive),
    f16: v.optional(positive),
    bf16: v.optional(positive),
  }),
  bandwidth: list(v.object({ bytes: positive, bytesPerSecond: positive }), 32, 1),
  launchMs: amount,
});
