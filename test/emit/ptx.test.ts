import { describe, expect, it } from 'vitest';
import { runToEnd } from '../../src/core/pacing.ts';
import { emitPtx } from '../../src/emit/ptx/emit.ts';
import { Builder } from '../../src/ir/builder.ts';
import { fromHalf, toHalf } from '../../src/ir/halves.ts';
import { ELEMENT_BYTES } from '../../src/ir/kernel.ts';
import { assemble, hasPtxas } from './ptxas.ts';

const builderOf = (indexBits: 32 | 64) => new Builder({ indexBits, fusedMultiplyAdd: true, nativeHalf: true });

/** Every operation on every type, on registers and on constants. */
function everyInstruction(indexBits: 32 | 64) {
  const builder = builderOf(indexBits);
  const thread = builder.builtin('thread').add(builder.builtin('groupZ')).add(builder.argument('index'));
  const output = builder.buffer('f64', true);
  let stored = 0;
  const keep = (value) => {
    const number = value.type === 'bool' ? value.select(builder.constant('f64', 1), 0) : value.convert('f64');
    builder.store(output, thread, number, { offset: 2 * stored++ });
  };
  for (const type of ['f32', 'f64', 'i32', 'index'] as const) {
    const isFloat = type.startsWith('f');
    const x = type === 'index' ? thread : builder.load(builder.buffer(type), thread, { lanes: 2 });
    const y = builder.argument(type);
    const binary = ['add', 'sub', 'mul', 'min', 'max', 'minNaN', 'maxNaN', 'eq', 'ne', 'lt', 'le', 'gt', 'ge', 'div'];
    for (const op of [...binary, ...(isFloat ? [] : ['rem', 'and', 'or', 'xor'])]) {
      for (const result of [x[op](y), x[op](3), x.like(-3)[op](x.like(5))]) keep(result);
    }
    const unary = isFloat
      ? ['sqrt', 'floor', 'round', 'isNaN']
      : ['not', 'shiftLeft', 'shiftRight', 'shiftRightUnsigned'];
    for (const op of ['neg', 'abs', 'subgroupXor', ...unary])
      for (const operand of [x, x.like(7)]) keep(operand[op](4));
    for (const to of ['f32', 'f64', 'i32', 'index'] as const) keep(x.convert(to));
    const mask = x.lt(y);
    for (const result of [mask.select(x, -1), mask.select(x.eq(1), mask.like(1)), mask.not().xor(mask.like(0))])
      keep(result);
    for (const result of [mask.anyLane(), mask.subgroupXor(1), x.fma(y, 2), builder.pack([y, y.like(1)])]) keep(result);
    if (x.lanes > 1) keep(x.shuffle(y.splat(2), [3, 0]).lane(1));
    for (const operand of [x, x.like(1)]) {
      if (type === 'f32') for (const result of [operand.bitcast(), toHalf(operand)]) keep(result);
      if (type === 'i32')
        for (const result of [operand.bitcast(), operand.fromHighWord(), fromHalf(operand)]) keep(result);
      if (type === 'f64') keep(operand.highWord());
    }
  }
  for (const element of ['f32', 'f64', 'i32', 'u16', 'u8'] as const) {
    const [global, shared] = [builder.buffer(element, true), builder.shared(element, 99)];
    for (let lanes = 1; lanes * ELEMENT_BYTES[element] <= 16; lanes *= 2) {
      const loaded = builder.load(global, thread, { lanes, offset: -16 });
      builder.store(shared, thread, loaded);
      builder.barrier();
      builder.store(global, 16, builder.load(shared, 0, { lanes, splat: true }), { streaming: true });
      builder.store(global, thread, loaded.like(1), { offset: 2 ** 32 });
    }
  }
  const total = builder.variable(builder.constant('f32', 0, 2));
  builder.loop(0, thread, 2, (counter) => {
    builder.branch(
      counter.eq(8),
      () => builder.break(),
      () => total.set(total.add(1)),
    );
  });
  keep(total);
  return builder.finish('everything', 64);
}

describe('PTX', () => {
  it.skipIf(!hasPtxas).each([
    ['sm_50', 32],
    ['sm_80', 64],
    ['sm_90a', 32],
  ] as const)('assembles every instruction for %s with %i-bit indices (needs ptxas)', (architecture, indexBits) => {
    expect(assemble(everyInstruction(indexBits), architecture)).toMatch(/Used \d+ registers/);
  });

  it('forbids the assembler to fuse a product and a sum', () => {
    const builder = builderOf(32);
    const data = builder.buffer('f32', true);
    builder.store(data, 0, builder.load(data, 0).mul(3).add(1));
    expect(runToEnd(emitPtx(builder.finish('unfused'), 'sm_80')).text).toMatch(/mul\.rn\.f32.*\n.*add\.rn\.f32/);
  });

  it('aligns each shared array for vector accesses', () => {
    const builder = builderOf(32);
    builder.shared('u8', 3);
    builder.shared('f32', 5);
    expect(runToEnd(emitPtx(builder.finish('shared'), 'sm_80')).sharedBytes).toBe(16 + 32);
  });
});
