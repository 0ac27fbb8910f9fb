/** Steps that no planner would make: real ones with fields changed at random, and then mostly made consistent again. */
import { DTYPES } from '../../../src/core/dtype.ts';
import { contiguous, reachOf } from '../../../src/core/layout.ts';
import { sizeOf } from '../../../src/core/shape.ts';
import { nodePlatform } from '../../../src/node-platform.ts';
import { ELEMENTWISE } from '../../../src/ops/elementwise.ts';
import { runtimeFunctions } from '../../../src/runtime/api.ts';
import { Runtime } from '../../../src/runtime/runtime.ts';
import { pick } from '../../conformance/inputs.ts';

/** By kind. */
export async function plannedSteps() {
  const runtime = new Runtime(nodePlatform, {}, { devices: ['cpu'], tuning: 'off', threads: 1 });
  const api = runtimeFunctions(runtime);
  const x = (...shape: number[]) => api.tensor(new Float32Array(sizeOf(shape)), shape);
  const heads = () => x(2, 35, 2, 8).transpose([0, 2, 1, 3]);
  const graphs = [
    x(5, 37).add(x(37)).mul(3).relu(),
    x(3, 20, 18).T.neg(),
    api.concat([x(4, 9), x(4, 17).abs()], 1),
    x(6, 7).pad([
      [1, 2],
      [0, 3],
    ]),
    api.eye(9).mul(x(9, 9)),
    x(7, 300).sum(1),
    x(3, 70, 18).max(1),
    x(4, 5, 33).transpose([1, 0, 2]).argmax(2),
    x(9, 41).softmax(),
    x(2, 19, 12).softmax(1),
    x(5, 33).layerNorm({ weight: x(33) }),
    x(5, 33).var(1),
    x(19, 23).matmul(x(23, 35)).add(x(35)).relu(),
    x(3, 8, 40).matmul(x(3, 17, 40).T),
    x(1, 130).matmul(x(130, 24)),
    x(40, 70).matmul(x(70, 1)),
    heads().matmul(heads().T).add(x(35)).softmax().matmul(heads()).transpose([0, 2, 1, 3]),
    x(1, 16, 9, 8).conv2d(x(16, 16, 3, 3), { padding: 1, bias: x(16) }),
    x(2, 4, 9, 11).conv2d(x(6, 2, 2, 3), { groups: 2, stride: 2 }),
    x(2, 5, 7, 19).conv2d(x(5, 1, 3, 3), { groups: 5, padding: 1 }),
    x(1, 12, 5, 6).conv2d(x(9, 12, 1, 1)),
    x(2, 3, 9, 20).maxPool2d(3, { stride: 2, padding: 1 }),
    x(1, 2, 8, 8).avgPool2d(2),
    x(2, 9, 5).take(api.tensor([1, 0, 8], [3], 'i32'), 1),
    x(3, 150).topK(5).indices,
  ];
  for (const graph of graphs) await api.plan(graph);
  const steps = runtime.engine.dispatcher.jobs().map(({ step }) => step);
  await api.close();
  const kinds = [...new Set(steps.map(({ kind }) => kind))];
  return Object.fromEntries(kinds.map((kind) => [kind, steps.filter((step) => step.kind === kind)]));
}

const VOCABULARIES = [
  DTYPES,
  Object.keys(ELEMENTWISE),
  ['sum', 'max', 'min', 'argmax', 'argmin'],
  ['reduce', 'rows'],
  ['full', 'fast'],
];
const JUNK = [null, '1', 0.5, 2 ** 53, -(2 ** 31), [], {}];

/** Every [holder, key] inside a value. */
export function placesIn(value) {
  if (typeof value !== 'object' || value === null) return [];
  return Object.keys(value).flatMap((key) => [[value, key], ...placesIn(value[key])]);
}

export function changed(value, random: () => number) {
  if (random() < 0.02) return pick(random, JUNK);
  if (typeof value === 'boolean') return !value;
  if (typeof value === 'string') return pick(random, VOCABULARIES.find((words) => words.includes(value)) ?? [value]);
  if (Array.isArray(value)) return random() < 0.5 ? value.toReversed() : value.slice(1);
  if (typeof value !== 'number') return value;
  const far = pick(random, [255, 4096, 2 ** 20]);
  return pick(random, [0, 1, 1, 2, 3, -value, value + 1, value - 1, 2 * value, Math.ceil(40 * random()), far]);
}

/** Each layout with its domain, and the lengths that the rest implies. */
function anatomyOf(step) {
  const over = (formula, domain) => formula.filter(({ strides }) => strides).map((term) => [term, domain]);
  const { batch, m, n, k, outer, inner, outputShape, imageShape, queries, keys, depth, width, length } = step;
  switch (step.kind) {
    case 'map':
      return {
        layouts: step.pieces.flatMap(({ formula, shape }) => over(formula, shape)),
        output: step.pieces.reduce((sum, { shape }) => sum + sizeOf(shape), 0),
      };
    case 'matmul':
      return {
        layouts: [[step.a, [...batch, m, k]], [step.b, [...batch, k, n]], ...over(step.epilogue, [...batch, m, n])],
        output: sizeOf([...batch, m, n]),
      };
    case 'attention':
      return {
        layouts: [
          [step.q, [...batch, queries, depth]],
          [step.k, [...batch, keys, depth]],
          [step.v, [...batch, keys, width]],
          ...over(step.formula, [...batch, queries, keys]),
        ],
        output: sizeOf([...batch, queries, width]),
      };
    case 'conv':
    case 'pool': {
      const taps = (outputShape[1] * imageShape[1] * sizeOf(step.window.size)) / step.groups;
      const dense = [[step.image, sizeOf(imageShape)], ...(step.kind === 'conv' ? [[step.filter, taps]] : [])];
      return { layouts: over(step.epilogue, outputShape), output: sizeOf(outputShape), dense };
    }
    case 'take':
      return {
        output: outer * step.inputs[step.indices].length * inner,
        dense: [[step.source, outer * length * inner]],
      };
    case 'topK':
      return { output: step.rows * k, dense: [[0, step.rows * length]] };
    default:
      return {
        layouts: over(step.formula, [...outer, ...inner]),
        output: sizeOf(step.perElement ? [...outer, ...inner] : outer),
      };
  }
}

/** Makes every buffer exactly as long as the step needs, so that the least overreach leaves it. */
function repair(step) {
  const { layouts = [], dense = [], output } = anatomyOf(step);
  step.output.length = output;
  for (const input of step.inputs) input.length = 1;
  const tidied = (strides, domain) => strides.map((stride, axis) => (domain[axis] === 1 ? 0 : stride));
  for (const [layout, domain] of layouts) {
    layout.strides = tidied(layout.strides, domain);
    layout.offset -= Math.min(0, reachOf(layout, domain)[0]);
    const input = step.inputs[layout.input];
    if (input) input.length = Math.max(input.length, reachOf(layout, domain)[1] + 1);
  }
  for (const [input, length] of dense) step.inputs[input].length = length;
  const filling = (shape) => ({ offset: 0, strides: tidied(contiguous(shape).strides, shape) });
  if (step.pieces?.length === 1) step.pieces[0].target = filling(step.pieces[0].shape);
  if (step.target) {
    const shape = [...step.batch, step.queries, step.width];
    if (reachOf(step.target, shape)[1] !== output - 1) step.target = filling(shape);
  }
}

export function mutantOf(planned, random: () => number) {
  const dtype = random() < 0.3 ? pick(random, DTYPES) : 'f32';
  const step = JSON.parse(JSON.stringify(planned).replaceAll('"f32"', `"${dtype}"`));
  const isSize = ([holder, key]) => typeof holder[key] === 'number' && !('dtype' in holder && key === 'length');
  for (let changes = Math.ceil(4 * random()); changes > 0; changes--) {
    const [holder, key] = pick(random, random() < 0.8 ? placesIn(step).filter(isSize) : placesIn(step));
    holder[key] = changed(holder[key], random);
  }
  try {
    if (random() < 0.9) repair(step);
  } catch {
    // It is beyond repair, which makes it a case for refusal.
  }
  return step;
}
