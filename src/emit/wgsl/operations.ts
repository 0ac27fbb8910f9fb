/**
 * Scalar operations in WGSL. A WGSL compiler may assume that no value is NaN or infinite, and rejects a constant
 * expression that is. So NaN is recognised by its bits, and such constants are made at run time.
 */
import type { ScalarType } from '../../ir/kernel.ts';
import { type Scalar, type ScalarOpcode, withOperator } from '../source/writer.ts';

const SMALLEST_NORMAL = 2 ** -126;

/** `zero` is an expression for a word that is zero, which the compiler cannot know. */
export const helpers = (zero: string): string[] => [
  `fn opaque(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ ${zero}); }`,
  'fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }',
  'fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }',
];

export function typeName(type: ScalarType): string {
  if (type === 'f64') throw new TypeError('WGSL emitter: WGSL has no f64');
  return type === 'index' ? 'i32' : type;
}

export function literal(type: ScalarType, value: number): string {
  if (type === 'bool') return String(value !== 0);
  if (typeName(type) === 'i32') return value < 0 ? `i32(${value | 0})` : `${value | 0}i`;
  if (Object.is(value, 0) || (Number.isFinite(value) && Math.abs(value) >= SMALLEST_NORMAL)) {
    // Nine digits identify an f32. Those of the largest round upwards, out of range, so it is written in full.
    const digits = Math.abs(value) < 2 ** 127 ? Number(value.toPrecision(9)) : value;
    return value < 0 ? `(${digits}f)` : `${digits}f`;
  }
  return `from_bits(${new Uint32Array(Float32Array.of(value).buffer)[0]}u)`;
}

function mayBeNaN({ type, constant }: Scalar): boolean {
  return type === 'f32' && (constant === undefined || Number.isNaN(constant));
}

function compare(op: ScalarOpcode, operands: readonly Scalar[]): string {
  const ordered = operands.filter(mayBeNaN).map(({ text }) => ` & !is_nan(${text})`);
  const test = `(${withOperator(op === 'ne' ? 'eq' : op, operands)})${ordered.join('')}`;
  return op === 'ne' ? `!(${test})` : test;
}

function extremeOrNaN(name: string, operands: readonly Scalar[]): string {
  const plain = `${name}(${operands[0].text}, ${operands[1].text})`;
  return operands.filter(mayBeNaN).reduce((inner, { text }) => `select(${inner}, ${text}, is_nan(${text}))`, plain);
}

/** Compilers rewrite x − x, x / x and x × 0 as constants, which is wrong of NaN and infinity. */
function invitesFolding(op: ScalarOpcode, [a, b]: readonly Scalar[]): boolean {
  if (a.type !== 'f32') return false;
  return op === 'mul' ? a.constant === 0 || b.constant === 0 : (op === 'sub' || op === 'div') && a.text === b.text;
}

export function operation(
  op: ScalarOpcode,
  operands: readonly Scalar[],
  result: ScalarType,
  immediates: readonly number[],
): string {
  const [a, b, c] = operands.map(({ text }) => text);
  const { type } = operands[0];
  if (invitesFolding(op, operands)) {
    const hidden = operands[0].constant === 0 ? 0 : 1;
    return withOperator(op, operands.with(hidden, { type, text: `opaque(${operands[hidden].text})` })) as string;
  }
  switch (op) {
    case 'abs':
    case 'sqrt':
    case 'floor':
    case 'round':
      return `${op}(${a})`;
    case 'min':
    case 'max':
      return `${op}(${a}, ${b})`;
    case 'minNaN':
    case 'maxNaN':
      return extremeOrNaN(op === 'minNaN' ? 'min' : 'max', operands);
    case 'isNaN':
      return type === 'f32' ? `is_nan(${a})` : 'false';
    case 'eq':
    case 'ne':
    case 'lt':
    case 'le':
    case 'gt':
    case 'ge':
      return compare(op, operands);
    case 'div':
    case 'rem':
      // Neither operand is negative, and unsigned division is the cheaper.
      return type === 'f32' ? `${a} / ${b}` : `i32(u32(${a}) ${op === 'div' ? '/' : '%'} u32(${b}))`;
    case 'fma':
      return type === 'f32' ? `fma(${a}, ${b}, ${c})` : `${a} * ${b} + ${c}`;
    case 'select':
      return `select(${c}, ${b}, ${a})`;
    case 'shiftLeft':
      return `${a} << u32(${b})`;
    case 'shiftRight':
      return `${a} >> u32(${b})`;
    case 'shiftRightUnsigned':
      return `i32(u32(${a}) >> u32(${b}))`;
    case 'convert':
      return `${typeName(result)}(${a})`;
    case 'bitcast':
      return `bitcast<${typeName(result)}>(${a})`;
    case 'subgroupXor':
      return type === 'bool'
        ? `bool(subgroupShuffleXor(u32(${a}), ${immediates[0]}u))`
        : `subgroupShuffleXor(${a}, ${immediates[0]}u)`;
    default: {
      const expression = withOperator(op, operands);
      if (!expression) throw new TypeError(`WGSL emitter: no rule for ${op}`);
      return expression;
    }
  }
}
