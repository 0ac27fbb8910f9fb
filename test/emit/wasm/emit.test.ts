import { describe, expect, it } from 'vitest';
import { runToEnd } from '../../../src/core/pacing.ts';
import { dialectOf, entryOf, probeEngine } from '../../../src/devices/wasm/engine.ts';
import { LOWEST_BUFFER_ADDRESS } from '../../../src/emit/wasm/access.ts';
import { emitWasm } from '../../../src/emit/wasm/emit.ts';
import { Builder } from '../../../src/ir/builder.ts';

const { relaxedSimd, fused } = probeEngine();
const ARRAYS = { f32: Float32Array, f64: Float64Array, i32: Int32Array, u16: Uint16Array, u8: Uint8Array };
const memory = new WebAssembly.Memory({ initial: 40_000, maximum: 40_000 });
const END = memory.buffer.byteLength;

/** Runs a kernel over buffers at the given addresses. */
function run(generate, addresses, scalars = []) {
  const builder = new Builder(dialectOf(fused));
  generate(builder);
  const bytes = runToEnd(emitWasm(builder.finish('test'), { relaxedSimd, sharedMemory: false }));
  new Float64Array(memory.buffer, 0, 16).set([...addresses, ...scalars]);
  entryOf(new WebAssembly.Instance(new WebAssembly.Module(bytes), { env: { memory } }))(0, 0, 0);
}

function map(type, resultType, lanes, columns, formula) {
  const addresses = [0, 1, 2].map((slot) => LOWEST_BUFFER_ADDRESS + slot * 1024);
  const { length } = columns[0];
  for (const slot of [0, 1]) new ARRAYS[type](memory.buffer, addresses[slot], length).set(columns[slot]);
  run((builder) => {
    const [a, b, output] = [builder.buffer(type), builder.buffer(type), builder.buffer(resultType, true)];
    builder.loop(0, length, lanes, (at) => {
      builder.store(output, at, formula(builder.load(a, at, { lanes }), builder.load(b, at, { lanes })));
    });
  }, addresses);
  return [...new ARRAYS[resultType](memory.buffer, addresses[2], length)];
}

const COMMON = {
  neg: [(a) => a.neg(), (a) => -a],
  abs: [(a) => a.abs(), Math.abs],
  add: [(a, b) => a.add(b), (a, b) => a + b],
  sub: [(a, b) => a.sub(b), (a, b) => a - b],
  mul: [(a, b) => a.mul(b), (a, b) => a * b],
  fma: [(a, b) => a.fma(b, 3), (a, b) => a * b + 3],
  minNaN: [(a, b) => a.minNaN(b), Math.min],
  maxNaN: [(a, b) => a.maxNaN(b), Math.max],
  maxOfConstant: [(a) => a.like(1).maxNaN(a), (a) => Math.max(a, 1)],
  eq: [(a, b) => a.eq(b).select(a, 7), (a, b) => (a === b ? a : 7)],
  ne: [(a, b) => a.ne(b).select(a, 7), (a, b) => (a !== b ? a : 7)],
  masks: [
    (a, b) => a.lt(b).and(a.ge(-3).not()).or(a.gt(8)).select(a, b),
    (a, b) => ((a < b && !(a >= -3)) || a > 8 ? a : b),
  ],
  le: [(a, b) => a.le(b).select(a.like(1), 0), (a, b) => Number(a <= b)],
};
const FLOAT = {
  div: [(a, b) => a.div(b), (a, b) => a / b],
  sqrt: [(a) => a.sqrt(), Math.sqrt],
  floor: [(a) => a.floor(), Math.floor],
  round: [(a) => a.round(), (a) => (a === 2.5 ? 2 : Math.round(a))],
  isNaN: [(a) => a.isNaN().select(5, a), (a) => (Number.isNaN(a) ? 5 : a)],
};
const INTEGER = {
  bits: [(a, b) => a.and(b).xor(a.not().or(9)), (a, b) => (a & b) ^ (~a | 9)],
  shifts: [
    (a) => a.shiftLeft(3).add(a.shiftRight(1)).add(a.shiftRightUnsigned(28)),
    (a) => (a << 3) + (a >> 1) + (a >>> 28),
  ],
};
const FLOATS = [
  [2.5, -4.25, Number.NaN, 9, 1, 3, -8, 0.75],
  [1.5, 2, 1, 9, Number.NaN, -3, -16, 4],
];
const INTEGERS = [
  [2, -4, 100, 9, 1, 3, -8, 0],
  [1, 2, 1, 9, -77, -3, -16, 4],
];

describe.each([
  ['f32', 1],
  ['f32', 2],
  ['f32', 4],
  ['f64', 1],
  ['f64', 2],
  ['i32', 1],
  ['i32', 2],
  ['i32', 4],
])('%s in %i lanes', (type, lanes) => {
  const columns = type === 'i32' ? INTEGERS : FLOATS;

  it('computes each operation as JavaScript does', () => {
    for (const [name, [formula, reference]] of Object.entries({ ...COMMON, ...(type === 'i32' ? INTEGER : FLOAT) })) {
      const expected = ARRAYS[type].from(columns[0], (a, at) => reference(a, columns[1][at]));
      expect(map(type, type, lanes, columns, formula), name).toEqual([...expected]);
    }
  });

  it('converts, and selects other types by its masks', () => {
    for (const other of ['f32', 'f64', 'i32'].filter((name) => name !== 'f64' || lanes <= 2)) {
      const chosen = map(type, other, lanes, INTEGERS, (a, b) => a.lt(b).select(a.convert(other), b.convert(other)));
      expect(chosen, other).toEqual(INTEGERS[0].map((a, at) => Math.min(a, INTEGERS[1][at])));
    }
  });

  it.runIf(lanes > 1)('moves values between lanes', () => {
    const order = Array.from({ length: lanes }, (_, lane) => lanes - 1 - lane);
    const reversed = (column) => column.map((_, at) => column[at ^ (lanes - 1)]);
    const fromSecond = order.map((lane) => lane + lanes);
    expect(map(type, type, lanes, INTEGERS, (a, b) => a.shuffle(b, fromSecond))).toEqual(reversed(INTEGERS[1]));
    const repack = (value) => value.builder.pack(order.map((lane) => value.lane(lane)));
    expect(map(type, type, lanes, INTEGERS, repack)).toEqual(reversed(INTEGERS[0]));
    const picked = map(type, type, lanes, INTEGERS, (a) => repack(a.gt(1)).select(a.like(1), 0));
    expect(picked).toEqual(reversed(INTEGERS[0]).map((a) => Number(a > 1)));
    const flagged = map(type, type, lanes, INTEGERS, (a) => a.eq(9).anyLane().select(a.like(1), 0));
    expect(flagged).toEqual(INTEGERS[0].map((_, at) => Number((at | (lanes - 1)) === (3 | (lanes - 1)))));
  });
});

it.each([1, 2])('splits and rebuilds the high word of %i doubles', (lanes) => {
  const values = [1.5, -2, 1 + 2 ** -40, 2 ** 100];
  expect(map('f64', 'f64', lanes, [values, values], (a) => a.highWord().fromHighWord())).toEqual([
    1.5,
    -2,
    1,
    2 ** 100,
  ]);
});

it.each(Object.keys(ARRAYS))('touches nothing past the count of a partial %s access, above 2 GiB', (element) => {
  const size = ARRAYS[element].BYTES_PER_ELEMENT;
  for (const lanes of element === 'f64' ? [1, 2] : [1, 2, 4]) {
    for (let count = 0; count <= lanes; count++) {
      for (const isConstant of [false, true]) {
        const source = END - count * size;
        new ARRAYS[element](memory.buffer, source, count).set([200, 201, 202, 203].slice(0, count));
        const target = new ARRAYS[element](memory.buffer, 2 ** 31 + 64, 9).fill(7);
        const generate = (builder) => {
          const [input, output] = [builder.buffer(element), builder.buffer(element, true)];
          const given = isConstant ? count : builder.argument('index');
          const loaded = builder.load(input, builder.builtin('groupX').sub(3), { lanes, count: given, offset: 3 });
          builder.store(output, 0, loaded);
          builder.store(output, 4, loaded, { count: given });
        };
        run(generate, [source, target.byteOffset], [count]);
        const lane = (at, filler) => (at < count ? 200 + at : filler);
        const expected = [
          ...[0, 1, 2, 3].map((at) => lane(at, at < lanes ? 0 : 7)),
          ...[0, 1, 2, 3, 4].map((at) => lane(at, 7)),
        ];
        expect([...target]).toEqual(expected);
      }
    }
  }
});

it('leaves only the innermost loop on a break', () => {
  const generate = (builder) => {
    const output = builder.buffer('i32', true);
    const total = builder.variable(builder.index(0));
    builder.loop(0, 4, 1, (outer) => {
      builder.loop(0, 100, 1, (inner) => {
        builder.branch(
          inner.le(outer),
          () => total.set(total.add(1)),
          () => builder.break(),
        );
      });
    });
    builder.store(output, 0, total.convert('i32'));
  };
  run(generate, [LOWEST_BUFFER_ADDRESS]);
  expect(new Int32Array(memory.buffer, LOWEST_BUFFER_ADDRESS, 1)[0]).toBe(10);
});
