/** Many clients that share tensors and do everything to them at random, with each answer checked by plain loops. */
import { setImmediate as turn } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { RidgepointError } from '../../src/core/errors.ts';
import { randomStream } from '../conformance/inputs.ts';

setFlagsFromString('--expose-gc');
export const collect = runInNewContext('gc');

/** Sides of square matrices: for the shortcut, for unpooled memory, for the pool, and for other threads. */
const SIDES = [2, 20, 48, 128];
export const LARGEST_BYTES = 4 * 128 * 128;
const CLIENTS = 8;
const SHARED = 24;
/** Whole numbers this small are exact in every dtype and order of summation. */
const clip = (value: number) => Math.max(-7, Math.min(7, value));

function grid(n: number, at: (row: number, column: number) => number) {
  const values = new Float32Array(n * n);
  for (let index = 0; index < values.length; index++) values[index] = at(Math.floor(index / n), index % n);
  return values;
}

function product(a: Float32Array, b: Float32Array, n: number) {
  const sums = new Float32Array(n * n);
  for (let row = 0; row < n; row++)
    for (let k = 0; k < n; k++) {
      const left = a[row * n + k];
      if (left !== 0) for (let column = 0; column < n; column++) sums[row * n + column] += left * b[k * n + column];
    }
  return sums.map(clip);
}

const rowOf = (a: Float32Array, n: number, row: number) => a.subarray(row * n, (row + 1) * n);

/** Each is the operation on tensors, and on their values. */
const OPERATIONS = [
  [(x) => x.neg(), (a) => a.map((value) => -value)],
  [(x, y) => x.maximum(y), (a, b) => a.map((value, at) => Math.max(value, b[at]))],
  [(x, y) => x.sub(y).clip(-7, 7), (a, b) => a.map((value, at) => clip(value - b[at]))],
  [(x, y) => x.matmul(y).clip(-7, 7), product],
  [(x) => x.T, (a, _, n) => grid(n, (row, column) => a[column * n + row])],
  [(x) => x.flatten().reshape(x.shape), (a) => a],
  [(x) => x.cast('f16').cast('f32'), (a) => a],
  [(x) => x.slice([null], [null], [-1]), (a, _, n) => grid(n, (row, column) => a[(n - 1 - row) * n + column])],
  [
    (x, y) => y.sub(x.sum(1, { keepDims: true })).clip(-7, 7),
    (a, b, n) => {
      const sums = Array.from({ length: n }, (_, row) => rowOf(a, n, row).reduce((sum, value) => sum + value));
      return grid(n, (row, column) => clip(b[row * n + column] - sums[row]));
    },
  ],
  [
    (x, y) => x.take(y.slice([0], [1]).flatten().gt(0).cast('i32').neg(), 0),
    (a, b, n) => grid(n, (row, column) => a[(b[row] > 0 ? n - 1 : 0) * n + column]),
  ],
  [
    (x, y, { concat }) => concat([x.split(2)[1], y.split(2)[0]]),
    (a, b) => a.map((_, at) => (at < a.length / 2 ? a[at + a.length / 2] : b[at - a.length / 2])),
  ],
  [
    (x, y) => y.sub(x.topK(2).values.slice([0, 1])).clip(-7, 7),
    (a, b, n) => {
      const seconds = Array.from({ length: n }, (_, row) => rowOf(a, n, row).toSorted()[n - 2]);
      return grid(n, (row, column) => clip(b[row * n + column] - seconds[row]));
    },
  ],
];

export interface Scenario {
  readonly seed: number;
  readonly actions: number;
  /** Devices to pin to, and options to switch between. */
  readonly pins?: readonly string[];
  readonly options?: readonly object[];
  /** Whether a read of the graph behind `node` may fail like this. */
  excuses?(error: RidgepointError, node): boolean;
}

/** Throws at the first wrong answer or unexcused failure, and otherwise returns the number of answers checked. */
export async function stress(runtime, { seed, actions, pins = [], options = [], excuses }: Scenario) {
  const random = randomStream(seed);
  const pick = (list) => list[Math.floor(random() * list.length)];
  const shared = [];
  let [left, answers] = [actions, 0];

  function share(tensor, values: Float32Array, n: number) {
    const entry = { tensor, values, n };
    if (shared.push(entry) > SHARED) {
      const [dropped] = shared.splice(Math.floor(random() * SHARED), 1);
      if (random() < 0.5) dropped.tensor.dispose();
    }
    return entry;
  }

  function create() {
    const [n, density] = [pick(SIDES), pick([1, 1, 0.03])];
    const values = grid(n, () => (random() < density ? Math.floor(random() * 5) - 2 : 0));
    return share(runtime.tensor(values, [n, n]), values, n);
  }

  function derive() {
    const x = pick(shared);
    const y = pick(shared.filter(({ n }) => n === x.n));
    const [onTensors, onValues] = pick(OPERATIONS);
    const build = () => onTensors(x.tensor, y.tensor, runtime);
    const made = random() < 0.5 ? runtime.scope(build) : build();
    return share(
      pins.length > 0 && random() < 0.2 ? made.to(pick(pins)) : made,
      onValues(x.values, y.values, x.n),
      x.n,
    );
  }

  /** Long enough to start computing by itself. */
  function deepen() {
    const { tensor, values, n } = pick(shared.filter((entry) => entry.n <= 48)) ?? create();
    let deep = tensor;
    for (let pairs = 505 + Math.floor(random() * 10); pairs > 0; pairs--) deep = deep.neg().neg();
    share(deep, values, n);
  }

  async function excusing(tensors, signal: AbortSignal | undefined, work: () => Promise<unknown>) {
    // Held, where failures are judged by their graphs, so that those are still there to see.
    const nodes = excuses ? tensors.map((tensor) => tensor.node('stress')) : [];
    for (const node of nodes) node.handles++;
    try {
      await work();
    } catch (error) {
      if (error.code === 'ABORTED' && signal?.aborted) return;
      if (!(error instanceof RidgepointError && nodes.some((node) => excuses(error, node)))) throw error;
    } finally {
      for (const node of nodes) node.releaseHandle();
    }
  }

  async function read({ tensor, values }) {
    const controller = random() < 0.15 ? new AbortController() : undefined;
    const { signal } = controller ?? {};
    const into = random() < 0.3 ? new Float32Array(values.length) : undefined;
    if (controller) void (random() < 0.5 ? turn() : Promise.resolve()).then(() => controller.abort());
    await excusing([tensor], signal, async () => {
      const found = await (signal || into ? tensor.data({ signal, into }) : tensor.data());
      const wrong = values.findIndex((value, at) => value !== found[at]);
      if (wrong >= 0) throw new Error(`element ${wrong} of ${tensor} is ${found[wrong]}, not ${values[wrong]}`);
      answers++;
    });
  }

  const onSome = (work) => () => {
    const tensors = [pick(shared).tensor, pick(shared).tensor];
    return excusing(tensors, undefined, () => work(...tensors));
  };
  const WEIGHTED = [
    [15, create],
    [80, derive],
    [60, () => read(derive())],
    [30, () => read(pick(shared))],
    [15, onSome(runtime.ready)],
    [4, onSome((x) => x.explain().then(String))],
    [4, onSome((x, y) => runtime.plan([x, y]).then(String))],
    [10, () => shared.length > 4 && shared.splice(Math.floor(random() * shared.length), 1)[0].tensor.dispose()],
    [10, turn],
    [2, () => options.length > 0 && runtime.configure(pick(options))],
    [1, () => runtime.close().catch((error) => (excuses ? undefined : Promise.reject(error)))],
    [1, deepen],
    [0.3, collect],
  ].flatMap(([weight, action]) => Array(Math.round(10 * weight)).fill(action));

  async function client() {
    try {
      while (left-- > 0) await pick(WEIGHTED)();
    } finally {
      left = 0;
    }
  }

  create();
  await Promise.all(Array.from({ length: CLIENTS }, client));
  for (const entry of shared) await read(entry);
  for (const { tensor } of shared.splice(0)) tensor.dispose();
  return answers;
}
