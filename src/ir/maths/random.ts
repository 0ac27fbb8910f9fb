/**
 * Random numbers as a pure function of position and seed, so that they fuse and are the same on every device.
 * The bits are Threefry-2×32 with 20 rounds (Salmon and others, 2011), which needs only adds, shifts and xors.
 */
import type { Value } from '../value.ts';
import { logOfNormal } from './logarithm.ts';
import { sineInQuadrant } from './trigonometry.ts';

const ROTATIONS = [13, 15, 26, 6, 17, 29, 16, 24];
const KEY_PARITY = 0x1bd11bda;
const ROUNDS = 20;
const ROUNDS_PER_KEY = 4;

function threefry(position: Value, seedLow: Value, seedHigh: Value): [Value, Value] {
  const keys = [seedLow, seedHigh, seedLow.xor(seedHigh).xor(KEY_PARITY)];
  let [first, second] = [position.add(seedLow), seedHigh];
  for (let round = 0; round < ROUNDS; round++) {
    const bits = ROTATIONS[round % ROTATIONS.length];
    first = first.add(second);
    const rotated = second.shiftLeft(bits).or(second.shiftRightUnsigned(32 - bits));
    second = rotated.xor(first);
    const injection = (round + 1) / ROUNDS_PER_KEY;
    if (!Number.isInteger(injection)) continue;
    first = first.add(keys[injection % keys.length]);
    second = second.add(keys[(injection + 1) % keys.length].add(injection));
  }
  return [first, second];
}

/** A multiple of 2⁻²⁴ in [0, 1). */
export function uniform(position: Value, seedLow: Value, seedHigh: Value): Value {
  const [word] = threefry(position, seedLow, seedHigh);
  const whole = word.shiftRightUnsigned(8).convert('f32');
  return whole.mul(2 ** -24);
}

/** Box and Muller's transform. The radius takes 31 bits, so the tails reach 6.6 standard deviations. */
export function normal(position: Value, seedLow: Value, seedHigh: Value): Value {
  const [radial, angular] = threefry(position, seedLow, seedHigh);
  const whole = radial.shiftRightUnsigned(1).convert('f32');
  const logarithm = logOfNormal(whole.fma(2 ** -31, 2 ** -32));
  // The two lowest bits pick the quadrant, and the 24 highest the angle within it.
  const angle = angular.shiftRight(8).convert('f32');
  const sine = sineInQuadrant(angular, angle.mul(Math.PI * 2 ** -25));
  return logarithm.mul(-2).sqrt().mul(sine);
}
