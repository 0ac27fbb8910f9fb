/** Seeded random kernels that use every opcode, in nested loops and branches, with more live values than registers. */
import { X86_DIALECT } from '../../../src/emit/x86/emit.ts';
import { Builder } from '../../../src/ir/builder.ts';
import type { Value } from '../../../src/ir/value.ts';
import { pick, randomStream } from '../../conformance/inputs.ts';

export const ARRAYS = { f32: Float32Array, f64: Float64Array, i32: Int32Array, u16: Uint16Array, u8: Uint8Array };
export const SCALARS = [5, -77, 2.5, -1 / 3];
/** Loads stay within the first elements of each buffer. Results go after those, each to a place of its own. */
const SHARED_ELEMENTS = 128;
const RELATIONS = ['eq', 'ne', 'lt', 'le', 'gt', 'ge'];

export function randomKernel(seed: number, lanes: number, vectorBytes: number, statements: number) {
  const random = randomStream(seed);
  const any = (choices) => pick(random, choices);
  const below = (limit: number) => Math.floor(random() * limit);
  const builder = new Builder(X86_DIALECT);
  const memories = Object.fromEntries(Object.keys(ARRAYS).map((element) => [element, builder.buffer(element, true)]));
  const floats = lanes * 8 <= vectorBytes ? ['f32', 'f64'] : ['f32'];
  const numbers = [...floats, 'i32'];
  let visible: Value[] = [
    builder.builtin('groupX'),
    ...['index', 'i32', 'f32', 'f64'].map((type) => builder.argument(type)),
  ];
  let variables = [];
  let elements = SHARED_ELEMENTS;

  const constant = (type, width) => {
    const special = type.startsWith('f') ? [0.5, Number.NaN, Number.POSITIVE_INFINITY] : [];
    return builder.constant(type, type === 'bool' ? below(2) : any([0, 1, -3, 40, ...special]), width);
  };
  const old = (type, width = lanes) => {
    const choices = visible.filter((value) => value.type === type && value.lanes === width);
    if (choices.length === 0 || random() < 0.1) return constant(type, width);
    return any(random() < 0.5 ? choices.slice(-3) : choices);
  };
  const computed = (type, width = lanes) => builder.variable(old(type, width));
  const small = (type, width) => old('i32', width).and(1023).add(1).convert(type);
  const finite = (value) => value.abs().lt(1e6).select(value, 7);
  const index = () => old('index', 1);
  const wrapped = (value) => value.rem(4096).sub(1000);
  const position = () => any([index().and(31), index().and(15).add(index().and(7)).add(3).mul(2)]);
  const access = (width) => ({
    lanes: width,
    offset: below(32),
    count: any([
      undefined,
      undefined,
      below(width + 1),
      index()
        .abs()
        .rem(width + 1),
    ]),
  });
  const shuffleOf = (width) => {
    const [block, step, flip] = [any([2, 4]), any([1, 2]), below(2 * width)];
    const lane = any([
      () => below(2 * width),
      (at) => at ^ flip,
      (at) => at * step + (flip & 1),
      (at) => at - (at % block) + ((at % block) >> 1) + (at & 1) * width + (flip & 1) * (block >> 1),
      (at) => (at < width / 2 ? at : at + width / 2) + (flip & 1) * (width >> 1),
    ]);
    return Array.from({ length: width }, (_, at) => lane(at) % (2 * width));
  };

  const expressions = [
    (width, type = any(numbers)) => old(type, width)[any(['add', 'sub', 'mul'])](old(type, width)),
    // Adding zero hides which of two zeros was chosen.
    (width, type = any(numbers)) => old(type, width)[any(['minNaN', 'maxNaN'])](old(type, width)).add(0),
    (width, type = any(numbers)) => small(type, width)[any(['min', 'max'])](small(type, width)),
    (width, type = any(numbers)) => small(type, width).fma(small(type, width), old(type, width)),
    (width) => old(any(numbers), width)[any(['neg', 'abs'])](),
    (width) => old(any(floats), width)[any(['sqrt', 'floor', 'round', 'isNaN'])](),
    (width, type = any(floats)) => old(type, width).div(old(type, width)),
    (width, type = any(['i32', 'bool'])) => old(type, width)[any(['and', 'or', 'xor'])](old(type, width)),
    (width) => old(any(['i32', 'bool']), width).not(),
    (width) => old('i32', width)[any(['shiftLeft', 'shiftRight', 'shiftRightUnsigned'])](below(32)),
    (width, type = any(numbers)) => old(type, width)[any(RELATIONS)](old(type, width)),
    (width, type = any([...numbers, 'bool'])) =>
      old('bool', any([1, width])).select(old(type, width), old(type, width)),
    (width) => finite(old(any(floats), width)).convert('i32'),
    (width) => old(any(numbers), width).convert(any(floats)),
    (width) => finite(old('f32', width)).bitcast(),
    (width) => computed('i32', width).bitcast(),
    (width) => (floats.length > 1 ? finite(old('f64', width)).highWord() : old('i32', width)),
    (width) => (floats.length > 1 ? old('i32', width).fromHighWord() : old('i32', width)),
    (width) => builder.compute('toHalf', 'i32', width, [small('f32', width).mul(-7.3)]),
    (width) => builder.compute('fromHalf', 'f32', width, [old('i32', width).and(0xbfff)]),
    () => old(any([...numbers, 'bool']), 1).splat(lanes),
    () => old(any([...numbers, 'bool'])).lane(below(lanes)),
    (_, type = any([...numbers, 'bool'])) => builder.pack(Array.from({ length: lanes }, () => old(type, 1))),
    (_, type = any([...numbers, 'bool'])) => (lanes > 1 ? old(type).shuffle(old(type), shuffleOf(lanes)) : index()),
    () => old('bool').anyLane(),
    () => small('i32', 1)[any(['div', 'rem'])](any([8, 7, small('i32', 1)])),
    () => wrapped(index()[any(['add', 'sub', 'mul', 'min', 'max', 'and', 'or', 'xor'])](index()).abs()),
    () =>
      wrapped(
        index()
          .fma(index(), 2 ** 40)
          .div(any([3, 64, index().abs().add(1)])),
      ),
    () =>
      any([index().neg(), index().not(), index().shiftRight(2), index().and(63).shiftLeft(3).shiftRightUnsigned(1)]),
    () => index()[any(RELATIONS)](index()),
    () => old('bool', 1).select(index(), index()),
    () => any([index().convert(any(numbers)), small(any(numbers), 1).neg().convert('index')]),
    (width) =>
      builder.load(memories[any([...numbers, 'u8', 'u16'])], position(), { ...access(width), splat: random() < 0.2 }),
    (width, type = any(numbers)) =>
      old(type, width).sub(builder.load(memories[type], position(), { lanes: width, splat: random() < 0.5 })),
  ];

  const keep = (value) => {
    const number =
      value.type === 'index'
        ? value.convert('i32')
        : value.type === 'bool'
          ? value.select(builder.constant('i32', 1), 0)
          : value;
    builder.store(memories[number.type], elements, number);
    elements += value.lanes;
  };
  const block = (length: number, depth: number, inLoop: boolean, ...given: Value[]) => {
    const [outerValues, outerVariables] = [visible, variables];
    [visible, variables] = [[...visible, ...given], [...variables]];
    for (let made = 0; made < length; made++) statement(depth, inLoop);
    for (const value of visible.slice(outerValues.length)) if (random() < 0.6) keep(value);
    [visible, variables] = [outerValues, outerVariables];
  };
  const statement = (depth: number, inLoop: boolean) => {
    const [roll, width] = [random(), any([1, lanes, lanes])];
    if (roll < 0.04 && depth < 3) {
      builder.loop(any([0, index().and(1)]), any([3, index().and(3)]), any([1, index().and(1).add(1)]), (counter) =>
        block(below(statements / 3), depth + 1, true, counter),
      );
    } else if (roll < 0.08 && depth < 3) {
      const side = () => block(below(statements / 4), depth + 1, inLoop);
      builder.branch(old('bool', 1), side, any([side, undefined]));
    } else if (roll < 0.09 && inLoop) {
      builder.branch(computed('bool', 1), () => builder.break());
    } else if (roll < 0.17) {
      variables.push(any([computed(any([...numbers, 'bool']), width), computed('index', 1)]));
      visible.push(variables.at(-1));
    } else if (roll < 0.32 && variables.length > 0) {
      const variable = any(variables);
      const other = old(variable.type, variable.lanes);
      variable.set(numbers.includes(variable.type) && random() < 0.5 ? variable.add(other) : other);
    } else if (roll < 0.37) {
      const element = any([...numbers, 'u8', 'u16']);
      const options = { ...access(width), streaming: random() < 0.3 };
      builder.store(memories[element], position(), old(element in { u8: 0, u16: 0 } ? 'i32' : element, width), options);
    } else {
      visible.push(any(expressions)(width));
    }
  };

  block(statements, 0, false);
  const buffers = Object.values(ARRAYS).map((array) =>
    array.from({ length: elements }, () => (random() - 0.5) * any([4, 1000])),
  );
  return { kernel: builder.finish('random'), buffers };
}
