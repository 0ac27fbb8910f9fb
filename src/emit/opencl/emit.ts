/** Turns a kernel into OpenCL C 1.2. Its parameters are the buffers, then the arguments. */
import type { Dialect } from '../../ir/builder.ts';
import type { Access, Builtin, ElementType, Kernel, Memory, ScalarType } from '../../ir/kernel.ts';
import { type Language, type Scalar, type ScalarOpcode, SourceWriter, withOperator } from '../source/writer.ts';

const ELEMENT_NAMES: Readonly<Record<ElementType, string>> = {
  f32: 'float',
  f64: 'double',
  i32: 'int',
  u16: 'ushort',
  u8: 'uchar',
};
const BUILTINS: Readonly<Record<Builtin, string>> = {
  thread: 'get_local_id(0)',
  groupX: 'get_group_id(0)',
  groupY: 'get_group_id(1)',
  groupZ: 'get_group_id(2)',
};
const FLOAT_FUNCTIONS: Readonly<Partial<Record<ScalarOpcode, string>>> = {
  abs: 'fabs',
  sqrt: 'sqrt',
  floor: 'floor',
  round: 'rint',
  min: 'fmin',
  max: 'fmax',
};

/** Halves may be loaded and stored without the extension that computes in them. */
const PREAMBLE = [
  '#pragma OPENCL FP_CONTRACT OFF',
  '#ifdef cl_khr_fp64',
  '#pragma OPENCL EXTENSION cl_khr_fp64 : enable',
  '#endif',
  'int to_half(float x) { ushort bits; vstore_half_rte(x, 0, (__private half *)&bits); return bits; }',
  'float from_half(int x) { ushort bits = x; return vload_half(0, (__private const half *)&bits); }',
];

export function entryName({ name }: Kernel): string {
  return `${name}_kernel`;
}

function literal(type: ScalarType, value: number, typeName: string): string {
  if (type === 'bool') return value ? 'true' : 'false';
  const text = Object.is(value, -0) ? '-0.0' : String(value).replace('Infinity', 'INFINITY').replace('NaN', 'NAN');
  if (type !== 'f32' && type !== 'f64') return `((${typeName})${Math.trunc(value) + 0})`;
  if (!Number.isFinite(value)) return `((${typeName})${text})`;
  return `(${/[.e]/.test(text) ? text : `${text}.0`}${type === 'f32' ? 'f' : ''})`;
}

/** Signed overflow is undefined in C, so what may wrap is done unsigned. `name` is the operands' type. */
function integerOperation(op: ScalarOpcode, operands: readonly Scalar[], name: string): string | undefined {
  const [a, b] = operands.map(({ text }) => text);
  const unsigned = operands.map((operand) => ({ ...operand, text: `(u${name})${operand.text}` }));
  switch (op) {
    case 'add':
    case 'sub':
    case 'mul':
    case 'neg':
    case 'div':
    case 'rem':
      return `(${name})(${withOperator(op, unsigned)})`;
    case 'abs':
      return `${a} < 0 ? (${name})(-${unsigned[0].text}) : ${a}`;
    case 'min':
    case 'max':
      return `${a} ${op === 'min' ? '<' : '>'} ${b} ? ${a} : ${b}`;
    case 'shiftLeft':
    case 'shiftRightUnsigned':
      return `(${name})(${unsigned[0].text} ${op === 'shiftLeft' ? '<<' : '>>'} ${b})`;
    case 'shiftRight':
      return `${a} >> ${b}`;
    default:
      return withOperator(op, operands);
  }
}

function languageFor(kernel: Kernel, dialect: Dialect): Language & { typeName(type: ScalarType): string } {
  const typeName = (type: ScalarType): string => {
    if (type === 'index') return kernel.indexBits === 64 ? 'long' : 'int';
    return type === 'bool' ? type : ELEMENT_NAMES[type];
  };
  const operation: Language['operation'] = (op, operands, result) => {
    const [a, b, c] = operands.map(({ text }) => text);
    const { type } = operands[0];
    const isFloat = type === 'f32' || type === 'f64';
    switch (op) {
      case 'select':
        return `${a} ? ${b} : ${c}`;
      case 'isNaN':
        return `${a} != ${a}`;
      case 'minNaN':
      case 'maxNaN':
        return `(${a} ${op === 'minNaN' ? '<' : '>'} ${b}) | (${a} != ${a}) ? ${a} : ${b}`;
      case 'fma':
        return dialect.fusedMultiplyAdd ? `fma(${a}, ${b}, ${c})` : `${a} * ${b} + ${c}`;
      case 'convert':
        // A plain cast of a float that is out of range would be undefined, and not just arbitrary.
        return isFloat && !result.startsWith('f')
          ? `convert_${typeName(result)}_sat(${a})`
          : `(${typeName(result)})${a}`;
      case 'bitcast':
        return `as_${typeName(result)}(${a})`;
      case 'highWord':
        return `(int)(as_long(${a}) >> 32)`;
      case 'fromHighWord':
        return `as_double((ulong)(uint)${a} << 32)`;
      case 'toHalf':
        return `to_half(${a})`;
      case 'fromHalf':
        return `from_half(${a})`;
    }
    if (isFloat && op in FLOAT_FUNCTIONS)
      return `${FLOAT_FUNCTIONS[op]}(${operands.map(({ text }) => text).join(', ')})`;
    const text = isFloat ? withOperator(op, operands) : integerOperation(op, operands, typeName(type));
    if (text === undefined) throw new TypeError(`OpenCL emitter: no ${op} for ${type}`);
    return text;
  };
  return {
    typeName,
    operation,
    literal: (type, value) => literal(type, value, typeName(type)),
    declaration: (name, type) => `${typeName(type)} ${name}`,
    argument: (slot) => `argument${slot}`,
    builtin: (name) => BUILTINS[name],
    barrier: 'barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);',
    load(writer, load) {
      const lanes = load.splat ? 1 : load.result.lanes;
      if (lanes === 1) return [placeOf(writer, load, 1)];
      const vector = writer.newName();
      writer.line(`${ELEMENT_NAMES[load.memory.element]}${lanes} ${vector} = ${placeOf(writer, load, lanes)};`);
      return Array.from({ length: lanes }, (_, lane) => `${vector}.s${lane.toString(16)}`);
    },
    store(writer, store) {
      const element = ELEMENT_NAMES[store.memory.element];
      const lanes = writer.lanes(store.value).map(({ text }) => `(${element})${text}`);
      const value = lanes.length === 1 ? lanes[0] : `(${element}${lanes.length})(${lanes.join(', ')})`;
      writer.line(`${placeOf(writer, store, lanes.length)} = ${value};`);
    },
  };
}

function nameOf({ space, slot }: Memory): string {
  return `${space}${slot}`;
}

function qualifiersOf({ space, writable }: Memory): string {
  return space === 'shared' ? '__local' : writable ? '__global' : '__global const';
}

/** Vectors are aligned, so they go through a vector pointer: `vloadn` would have to assume that they are not. */
function placeOf(writer: SourceWriter, { memory, index, offset }: Access, lanes: number): string {
  const element = `${nameOf(memory)}[${writer.scalar(index)}${offset === 0 ? '' : ` + ${offset}`}]`;
  return lanes === 1 ? element : `*(${qualifiersOf(memory)} ${ELEMENT_NAMES[memory.element]}${lanes} *)&${element}`;
}

export function* emitOpencl(kernel: Kernel, dialect: Dialect): Generator<void, string> {
  const language = languageFor(kernel, dialect);
  const writer = new SourceWriter(language);
  for (const memory of kernel.shared) {
    writer.line(
      `__local ${ELEMENT_NAMES[memory.element]} ${nameOf(memory)}[${memory.length}] __attribute__((aligned(16)));`,
    );
  }
  yield* writer.block(kernel.body);
  const parameters = [
    ...kernel.buffers.map(
      (memory) => `${qualifiersOf(memory)} ${ELEMENT_NAMES[memory.element]} *restrict ${nameOf(memory)}`,
    ),
    ...kernel.arguments.map((type, slot) => `${language.typeName(type)} ${language.argument(slot, type)}`),
  ];
  return [
    ...PREAMBLE,
    `__kernel __attribute__((reqd_work_group_size(${kernel.workgroupSize}, 1, 1)))`,
    `void ${entryName(kernel)}(${parameters.join(', ')}) {`,
    writer.text(),
    '}',
  ].join('\n');
}
