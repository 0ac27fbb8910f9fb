/**
 * One side of one case, in a process of its own so that its peak memory is its own:
 * peer.ts SIDE FOLDER NETWORK BATCH [DEVICES].
 * Each line on stdin is a number of milliseconds to keep running for, and is answered with one line of JSON.
 */
import { join } from 'node:path';
import { serve } from '../sides.ts';
import { type Input, NETWORKS } from './networks.ts';

/** Runs the model on inputs that are already loaded, and reads its output into an array. */
type Run = () => Promise<Float32Array>;

export interface Reply {
  readonly timesMs: number[];
  readonly peakBytes: number;
  /** Of the last run. */
  readonly output: number[];
}

async function openRidgepoint(path: string, inputs: [string, Input][], devices: string[] | undefined): Promise<Run> {
  const { configure, loadOnnx, tensor } = await import('../../dist/node.js');
  if (devices) configure({ devices });
  const model = await loadOnnx(path);
  const feed = Object.fromEntries(inputs.map(([name, { values, shape }]) => [name, tensor(values, shape)]));
  return async () => (await model.run(feed)).output.data() as Promise<Float32Array>;
}

async function openOnnxruntime(path: string, inputs: [string, Input][]): Promise<Run> {
  process.env.ORT_DISABLE_TELEMETRY = '1';
  const { InferenceSession, Tensor } = await import('onnxruntime-node');
  const session = await InferenceSession.create(path);
  const feed = Object.fromEntries(inputs.map(([name, { values, shape }]) => [name, new Tensor(values, shape)]));
  return async () => (await session.run(feed)).output.data as Float32Array;
}

const [side, folder, network, batch, devices] = process.argv.slice(2);
const path = join(folder, `${network}.onnx`);
const inputs = Object.entries(NETWORKS[network].inputs(Number(batch)));
const run = await (side === 'ridgepoint'
  ? openRidgepoint(path, inputs, devices?.split(','))
  : openOnnxruntime(path, inputs));

await serve(async (durationMs: number): Promise<Reply> => {
  const timesMs: number[] = [];
  let output: Float32Array;
  const end = performance.now() + durationMs;
  do {
    const start = performance.now();
    output = await run();
    timesMs.push(performance.now() - start);
  } while (performance.now() < end);
  return { timesMs, peakBytes: process.resourceUsage().maxRSS * 1024, output: [...output] };
});
