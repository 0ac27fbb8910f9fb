/** Runs programs for any CPU target in plain JavaScript, and fails on an access outside a buffer. */
import type { Instruction, Kernel, Operand } from '../../../../src/ir/kernel.ts';
import type { Program } from '../../../../src/kernels/program.ts';

const VIEWS = { f32: Float32Array, f64: Float64Array, i32: Int32Array, u16: Uint16Array, u8: Uint8Array };
const BINARY = { add: '+', sub: '-', mul: '*', div: '/', rem: '%', and: '&', or: '|', xor: '^', shiftLeft: '<<' };
const COMPARE = { eq: '===', ne: '!==', lt: '<', le: '<=', gt: '>', ge: '>=' };
const OPERATORS = { ...BINARY, ...COMPARE, shiftRight: '>>', shiftRightUnsigned: '>>>' };

const float = new Float32Array(1);
const word = new Int32Array(float.buffer);
const helpers = {
  toBits: (x) => float.fill(x) && word[0],
  fromBits: (x) => word.fill(x) && float[0],
  inside(memory, index) {
    if (!(index >= 0 && index < memory.length)) throw new RangeError(`element ${index} of ${memory.length}`);
    return index;
  },
  checkDivision(a, b) {
    if (a < 0 || b <= 0) throw new RangeError(`integer division of ${a} by ${b}`);
  },
};

const name = (operand: Operand, lane = 0) => (operand.id < 0 ? `(${operand.constant})` : `v${operand.id}_${lane}`);
const eachLane = (operand: Operand, write: (lane: number) => string) =>
  Array.from({ length: operand.lanes }, (_, lane) => write(lane)).join('');

function expression({ op, result, operands, immediates }, lane: number): string {
  const [a, b, c] = operands.map((operand) => name(operand, lane));
  const isInteger = result.type === 'i32' || result.type === 'index';
  if (op === 'mul' && result.type === 'i32') return `Math.imul(${a},${b})`;
  if (isInteger && (op === 'div' || op === 'rem')) return `(checkDivision(${a},${b}),${a}${OPERATORS[op]}${b})`;
  if (op in OPERATORS) return `${a}${OPERATORS[op]}${b}`;
  const source = operands[immediates[lane] < result.lanes ? 0 : 1];
  const others = {
    fma: () => `${a}*${b}+${c}`,
    neg: () => `-${a}`,
    abs: () => `Math.abs(${a})`,
    not: () => (result.type === 'bool' ? `!${a}` : `~${a}`),
    isNaN: () => `${a}!==${a}`,
    min: () => `Math.min(${a},${b})`,
    max: () => `Math.max(${a},${b})`,
    maxNaN: () => `Math.max(${a},${b})`,
    select: () => `${a}?${b}:${c}`,
    convert: () => a,
    bitcast: () => `${isInteger ? 'toBits' : 'fromBits'}(${a})`,
    splat: () => name(operands[0]),
    pack: () => name(operands[lane]),
    extract: () => name(operands[0], immediates[0]),
    shuffle: () => name(source, immediates[lane] % result.lanes),
    anyLane: () => `${eachLane(operands[0], (at) => `${name(operands[0], at)}||`)}0`,
  };
  return others[op]();
}

function statement(instruction: Instruction): string {
  const block = (body: Instruction[]) => `{${body.map(statement).join('\n')}}`;
  const define = (result: Operand, value: (lane: number) => string) =>
    eachLane(result, (lane) => `let ${name(result, lane)}=${value(lane)};`);
  const element = ({ memory, index, offset }, lane: number) =>
    `m[${memory.slot}][inside(m[${memory.slot}],${name(index)}+${offset + lane})]`;
  const live = ({ count }: { count?: Operand }, lane: number) => (count ? `${lane}<${name(count)}` : 'true');
  switch (instruction.kind) {
    case 'compute': {
      const rounding = { f32: 'Math.fround', i32: '~~', index: 'Math.trunc', f64: '', bool: '+' }[
        instruction.result.type
      ];
      return define(instruction.result, (lane) => `${rounding}(${expression(instruction, lane)})`);
    }
    case 'argument':
      return define(instruction.result, () => `args[${instruction.slot}]`);
    case 'builtin':
      return define(instruction.result, () => instruction.name);
    case 'declare':
      return define(instruction.result, (lane) => name(instruction.value, lane));
    case 'assign':
      return eachLane(
        instruction.value,
        (lane) => `${name(instruction.variable, lane)}=${name(instruction.value, lane)};`,
      );
    case 'load':
      return define(
        instruction.result,
        (lane) => `${live(instruction, lane)}?${element(instruction, instruction.splat ? 0 : lane)}:0`,
      );
    case 'store':
      return eachLane(
        instruction.value,
        (lane) => `if(${live(instruction, lane)})${element(instruction, lane)}=${name(instruction.value, lane)};`,
      );
    case 'loop': {
      const [counter, start, end, step] = [
        instruction.counter,
        instruction.start,
        instruction.end,
        instruction.step,
      ].map((operand) => name(operand));
      return `for(let ${counter}=${start};${counter}<${end};${counter}+=${step})${block(instruction.body)}`;
    }
    case 'branch':
      return `if(${name(instruction.condition)})${block(instruction.taken)}else${block(instruction.otherwise)}`;
    default:
      return instruction.kind === 'break' ? 'break;' : '';
  }
}

function compile(kernel: Kernel) {
  const source = `return (m,args,groupX,thread)=>{${kernel.body.map(statement).join('\n')}}`;
  return new Function(...Object.keys(helpers), source)(...Object.values(helpers));
}

/** Every bit set: NaN in each float type. */
const poisoned = (bytes: number) => new Uint8Array(bytes).fill(255).buffer;

/** Tasks run last first, and take turns among the threads. */
export function simulate(program: Program, outputBytes: number, inputs: ArrayBuffer[]): ArrayBuffer {
  const forms = program.forms.map((form) => simulate(form.maker, form.bytes, [inputs[form.input]]));
  const buffers = [poisoned(outputBytes), ...inputs, ...forms, ...program.scratch.map(poisoned)];
  for (const launch of program.launches) {
    const kernel = launch.build();
    const run = compile(kernel);
    const memories = kernel.buffers.map(({ element }, slot) => new VIEWS[element](buffers[launch.buffers[slot]]));
    for (let task = launch.groups[0] - 1; task >= 0; task--)
      run(memories, launch.arguments, task, task % (launch.threads ?? 1));
  }
  return buffers[0];
}
