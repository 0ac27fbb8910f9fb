/** The S-shaped functions and the activations built on them. None branches. */
import type { Value } from '../value.ts';
import { ERF, NORMAL_TAIL } from './coefficients.ts';
import { exp, expFactors, expm1 } from './exponential.ts';
import { flipSign, forType, leadingWord, polynomial } from './float.ts';
import { log1p } from './logarithm.ts';

/** Past this, e⁻ˣ is lost beside 1 in either type. */
const SATURATION = 40;
/** Keeps a × P normal for the smallest normal a, on targets that would flush it before adding a. */
const ERF_LIFT = 16;
const GELU_CUBIC = 0.044715;

function onePlusExp(x: Value): Value {
  const [fraction, scale] = expFactors(x);
  return fraction.fma(scale, 1);
}

export function sigmoid(x: Value): Value {
  return x.like(1).div(onePlusExp(x.neg()));
}

export function silu(x: Value): Value {
  return x.div(onePlusExp(x.neg()));
}

/** tanh a = (e²ᵃ − 1) / (e²ᵃ + 1) */
export function tanh(x: Value): Value {
  const a = x.abs().minNaN(SATURATION / 2);
  const grown = expm1(a.add(a));
  return flipSign(grown.div(grown.add(2)), leadingWord(x));
}

/** erf a = 1 − e^(−a (1 + P)), where P is smooth. Through `expm1`, this one form is accurate near zero as well. */
export function erf(x: Value): Value {
  const a = x.abs().minNaN(forType(x, { f32: 4, f64: 6 }));
  const excess = x.type === 'f32' ? polynomial(a, ERF.f32) : polynomial(a.div(a.add(4)), ERF.f64).add(a);
  const lifted = a.mul(ERF_LIFT);
  return flipSign(expm1(lifted.fma(excess, lifted).mul(-1 / ERF_LIFT)).abs(), leadingWord(x));
}

/** x Φ(x). In f32 the tail of Φ is a polynomial to the power −16: four squarings and a division, and no exponential. */
export function gelu(x: Value): Value {
  if (x.type === 'f64') return x.mul(erf(x.mul(Math.SQRT1_2)).fma(0.5, 0.5));
  let power = polynomial(x.abs(), NORMAL_TAIL.f32);
  for (let squaring = 0; squaring < 4; squaring++) power = power.mul(power);
  const tail = x.like(1).div(power);
  return x.mul(x.lt(0).select(tail, x.like(1).sub(tail)));
}

/** x (1 + tanh u) / 2 = x / (1 + e⁻²ᵘ), with u = √(2/π) (x + 0.044715 x³). */
export function geluTanh(x: Value): Value {
  const slope = -2 * Math.sqrt(2 / Math.PI);
  return x.div(onePlusExp(x.mul(x.mul(x).fma(slope * GELU_CUBIC, slope))));
}

/** ln(1 + eˣ) = max(x, 0) + ln(1 + e^−|x|) */
export function softplus(x: Value): Value {
  return x.max(0).add(log1p(exp(x.abs().neg())));
}

export function elu(x: Value, alpha: Value): Value {
  return x.ge(0).select(x, expm1(x.maxNaN(-SATURATION)).mul(alpha));
}

export function leakyRelu(x: Value, slope: Value): Value {
  return x.gt(0).select(x, x.mul(slope));
}
