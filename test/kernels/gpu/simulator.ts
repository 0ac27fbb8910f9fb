/**
 * A GPU with any limits, simulated in JavaScript. Each thread is a generator that pauses at barriers. It fails on what
 * real hardware lets pass: an access that is out of bounds or misaligned, a race, a read of shared memory that nothing
 * wrote, a barrier that some threads miss, and a launch that passes a limit of the target.
 */
import { BYTES } from '../../../src/core/dtype.ts';
import { bytesOf } from '../../../src/core/host-buffer.ts';
import { runToEnd } from '../../../src/core/pacing.ts';
import type { Device } from '../../../src/devices/device.ts';
import { ProgramCache, resolveArgument } from '../../../src/devices/programs.ts';
import { type Language, SourceWriter, withOperator } from '../../../src/emit/source/writer.ts';
import { ELEMENT_BYTES, type Kernel } from '../../../src/ir/kernel.ts';
import { gpuRecipes } from '../../../src/kernels/gpu/recipes.ts';
import type { GpuTarget } from '../../../src/kernels/target.ts';

const ARRAYS = { f32: Float32Array, f64: Float64Array, i32: Int32Array, u16: Uint16Array, u8: Uint8Array };
const SEVERAL = -1;

function demand(holds: boolean, fault: string) {
  if (!holds) throw new Error(`simulated GPU: ${fault}`);
}

const [floats, doubles] = [new Float32Array(1), new Float64Array(1)];
const [floatWords, doubleWords] = [new Int32Array(floats.buffer), new Int32Array(doubles.buffer)];
const helpers = {
  toBits: (x) => floats.fill(x) && floatWords[0],
  fromBits: (x) => floatWords.fill(x) && floats[0],
  highWord: (x) => doubles.fill(x) && doubleWords[1],
  fromHighWord: (x) => doubleWords.fill(0).fill(x, 1) && doubles[0],
  round: (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x)),
  dividend(a, b) {
    if (a < 0 || b <= 0) demand(false, `${a} is divided by ${b}`);
    return a;
  },
};

function expression(op, operands, result, immediates) {
  const [a, b, c] = operands.map(({ text }) => text);
  const { type } = operands[0];
  const isInteger = type === 'i32' || type === 'index';
  const special = {
    select: `${a} ? ${b} : ${c}`,
    isNaN: `${a} !== ${a}`,
    fma: `${a} * ${b} + ${c}`,
    convert: result === 'index' ? `Math.trunc(${a})` : a,
    bitcast: `${type === 'f32' ? 'toBits' : 'fromBits'}(${a})`,
    shiftLeft: `${a} << ${b}`,
    shiftRight: `${a} >> ${b}`,
    shiftRightUnsigned: `${a} >>> ${b}`,
    minNaN: `Math.min(${a}, ${b})`,
    maxNaN: `Math.max(${a}, ${b})`,
    subgroupXor: `yield [${immediates[0]}, ${a}]`,
    ...(isInteger && { div: `Math.trunc(dividend(${a}, ${b}) / ${b})`, rem: `dividend(${a}, ${b}) % ${b}` }),
    ...(type === 'i32' && { mul: `Math.imul(${a}, ${b})` }),
  };
  const call = `${op in helpers ? '' : 'Math.'}${op}(${operands.map(({ text }) => text)})`;
  return special[op] ?? withOperator(op, operands) ?? call;
}

const ROUNDED = { f32: (x) => `Math.fround(${x})`, i32: (x) => `(${x}) | 0`, bool: (x) => `!!(${x})` };

function locate(writer: SourceWriter, { memory, index, offset }, lanes: number, mode: 'read' | 'write') {
  const name = `${memory.space}[${memory.slot}]`;
  const at = writer.define('index', `${name}.${mode}(${writer.scalar(index)} + ${offset}, ${lanes}, thread)`).text;
  return Array.from({ length: lanes }, (_, lane) => `${name}.elements[${at} + ${lane}]`);
}

const JAVASCRIPT: Language = {
  literal: (type, value) => (type === 'bool' ? String(value !== 0) : `(${Object.is(value, -0) ? '-0' : value})`),
  declaration: (name) => `let ${name}`,
  operation(op, operands, result, immediates) {
    const text = expression(op, operands, result, immediates);
    return ROUNDED[result]?.(text) ?? text;
  },
  argument: (slot) => `values[${slot}]`,
  builtin: (name) => name,
  barrier: 'yield [0];',
  load: (writer, load) => locate(writer, load, load.result.lanes, 'read'),
  store(writer, store) {
    const places = locate(writer, store, store.value.lanes, 'write');
    for (const [lane, { text }] of writer.lanes(store.value).entries()) writer.line(`${places[lane]} = ${text};`);
  },
};

/** Memory that remembers who touched each element since the last barrier. Threads count from 1. */
class Watched {
  elements;
  /** Added to thread numbers, to tell the workgroups of a launch apart. */
  firstThread = 1;
  #name;
  #writers;
  #readers;
  #written;

  constructor(name: string, memory, elements) {
    this.#name = `${name}, ${memory.space} memory ${memory.slot}`;
    this.elements = elements;
    if (memory.writable) [this.#writers, this.#readers] = [0, 0].map(() => new Int32Array(elements.length));
    if (memory.space === 'shared') this.#written = new Uint8Array(elements.length);
  }

  passBarrier() {
    this.#writers.fill(0);
    this.#readers.fill(0);
  }

  read(at: number, lanes: number, thread: number) {
    this.#check(at, lanes);
    const self = this.firstThread + thread;
    for (let place = at; this.#writers && place < at + lanes; place++) {
      if (this.#written?.[place] === 0) this.#fail('nothing wrote', place);
      if (this.#writers[place] && this.#writers[place] !== self) this.#fail('a read races a write of', place);
      this.#readers[place] = this.#readers[place] && this.#readers[place] !== self ? SEVERAL : self;
    }
    return at;
  }

  write(at: number, lanes: number, thread: number) {
    this.#check(at, lanes);
    const self = this.firstThread + thread;
    for (let place = at; place < at + lanes; place++) {
      const [writer, reader] = [this.#writers[place] || self, this.#readers[place] || self];
      if (writer !== self || reader !== self) this.#fail('a write races another use of', place);
      this.#writers[place] = self;
      if (this.#written) this.#written[place] = 1;
    }
    return at;
  }

  #check(at: number, lanes: number) {
    if (!(at >= 0 && at + lanes <= this.elements.length)) this.#fail('out of bounds at', at);
    if (at % lanes !== 0 || lanes * this.elements.BYTES_PER_ELEMENT > 16)
      this.#fail(`${lanes} lanes cannot start at`, at);
  }

  #fail(fault: string, place: number) {
    demand(false, `${this.#name}: ${fault} element ${place} of ${this.elements.length}`);
  }
}

function compile(kernel: Kernel, target: GpuTarget) {
  const sharedBytes = kernel.shared.reduce((bytes, { element, length }) => bytes + ELEMENT_BYTES[element] * length, 0);
  demand(sharedBytes <= target.sharedBytesPerWorkgroup, `${kernel.name} takes ${sharedBytes} shared bytes`);
  demand(kernel.workgroupSize <= target.maxWorkgroupSize, `${kernel.name} takes ${kernel.workgroupSize} threads`);
  demand(kernel.buffers.length <= target.maxBuffersPerKernel, `${kernel.name} binds ${kernel.buffers.length} buffers`);
  const writer = new SourceWriter(JAVASCRIPT);
  runToEnd(writer.block(kernel.body));
  const source = `return function* (global, shared, values, thread, groupX, groupY, groupZ) {\n${writer.text()}\n}`;
  return { kernel, start: new Function(...Object.keys(helpers), source)(...Object.values(helpers)) };
}

function runWorkgroup({ kernel, start }, global, values, group: number[], target: GpuTarget) {
  const shared = kernel.shared.map(
    (memory) => new Watched(kernel.name, memory, new ARRAYS[memory.element](memory.length)),
  );
  const threads = Array.from({ length: kernel.workgroupSize }, (_, id) => start(global, shared, values, id, ...group));
  for (let pauses = threads.map((thread) => thread.next().value); pauses.some(Boolean); ) {
    const distance = pauses[0]?.[0];
    demand(
      pauses.every((pause) => pause && pause[0] === distance),
      `${kernel.name} diverges at a barrier`,
    );
    demand(distance < target.subgroupSize, `${kernel.name} exchanges outside a subgroup`);
    if (distance === 0) for (const memory of shared) memory.passBarrier();
    pauses = threads.map((thread, id) => thread.next(pauses[id ^ distance][1]).value);
  }
}

function run(launch, buffers, scalars, target: GpuTarget) {
  const { code } = launch.kernel;
  const global = code.kernel.buffers.map((memory, slot) => {
    const { bytes, length } = buffers[launch.buffers[slot]];
    const bindings = launch.buffers.filter((position) => position === launch.buffers[slot]).length;
    demand(bindings === 1 || !memory.writable, `${code.kernel.name} binds a writable buffer twice`);
    const elements = new ARRAYS[memory.element](bytes.buffer, 0, Math.floor(length / ELEMENT_BYTES[memory.element]));
    return new Watched(code.kernel.name, memory, elements);
  });
  const values = launch.arguments.map((argument) => resolveArgument(argument, scalars));
  const [x, y, z] = launch.groups;
  demand(
    launch.groups.every((count, axis) => count >= 1 && count <= target.maxGroups[axis]),
    `a grid of ${launch.groups}`,
  );
  for (let group = 0; group < x * y * z; group++) {
    for (const memory of global) memory.firstThread = 1 + group * code.kernel.workgroupSize;
    runWorkgroup(code, global, values, [group % x, Math.floor(group / x) % y, Math.floor(group / x / y)], target);
  }
}

export function simulatedGpu(name: string, target: GpuTarget): Device {
  const programs = new ProgramCache({ compile: (kernel) => compile(kernel, target) });
  const [memoryBytes, maxBufferBytes] = [2 ** 32, 2 ** 30];
  const hardware = { cacheBytes: {}, tensorCores: [], features: [], deviations: [] };
  /** Pooled buffers are larger than their data, so each routine remembers the true lengths. */
  const sized = (routine, lengths: number[]) => ({
    ...routine,
    lengths: [...lengths, ...routine.forms.map(({ bytes }) => bytes), ...routine.scratch],
    forms: routine.forms.map((form) => ({ ...form, maker: sized(form.maker, [form.bytes, lengths[1 + form.input]]) })),
  });
  return {
    info: {
      id: 'opencl:0',
      kind: 'opencl',
      name,
      driver: name,
      chip: name,
      software: true,
      memoryBytes,
      maxBufferBytes,
      hardware,
    },
    candidates: (step) => gpuRecipes(step, target),
    compile: (step, candidate) =>
      sized(
        programs.compile(candidate.program()),
        [step.output, ...step.inputs].map(({ dtype, length }) => length * BYTES[dtype]),
      ),
    allocate: (byteLength) => ({ byteLength, bytes: new Uint8Array(byteLength).fill(0xff) }),
    free() {},
    write: ({ bytes }, source) => bytes.set(bytesOf(source)),
    read: ({ bytes }, host) => bytesOf(host).set(bytes.subarray(0, host.byteLength)),
    launch(routine, buffers, scalars, onTimed) {
      const started = performance.now();
      const exact = buffers.map(({ bytes }, at) => ({ bytes, length: routine.lengths[at] }));
      for (const launch of routine.launches) run(launch, exact, scalars, target);
      onTimed?.(performance.now() - started);
    },
    finish() {},
    close() {},
  };
}

/** Subgroups, 64-bit indices and plenty of shared memory. */
export const ROOMY: GpuTarget = {
  indexBits: 64,
  fusedMultiplyAdd: false,
  nativeHalf: false,
  computeUnits: 4,
  maxWorkgroupSize: 1024,
  maxThreadsPerUnit: 2048,
  registersPerUnit: 65_536,
  sharedBytesPerWorkgroup: 96 * 1024,
  sharedBytesPerUnit: 192 * 1024,
  subgroupSize: 32,
  maxGroups: [2 ** 31 - 1, 65_535, 65_535],
  maxBuffersPerKernel: 256,
  f64: true,
};

/** The least that WebGPU promises, with a grid so narrow that small work already folds. */
export const CRAMPED: GpuTarget = {
  ...ROOMY,
  indexBits: 32,
  computeUnits: 1,
  maxWorkgroupSize: 128,
  maxThreadsPerUnit: 512,
  sharedBytesPerWorkgroup: 16 * 1024,
  sharedBytesPerUnit: 32 * 1024,
  subgroupSize: 1,
  maxGroups: [3, 5, 65_535],
  maxBuffersPerKernel: 8,
  f64: false,
};
