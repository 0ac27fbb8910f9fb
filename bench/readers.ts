/**
 * The time and memory of each file reader at a usual size and at ten times that, and on files made to exhaust it. Each
 * is read in a new process whose heap is capped.
 *
 *   npm run build && node bench/readers.ts [PART OF A NAME...]
 */
import { spawnSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as api from '../dist/node.js';
import { hashOfText } from '../src/core/hash.ts';
import { npy, safetensors, zipOfEmptyEntries } from '../test/formats/samples.ts';
import { ModelWriter } from '../test/onnx/writer.ts';
import { rounded } from './figures.ts';

const HEAP_CAP_MB = 384;
/** Just under the limit on the length of a header or a tuning file. */
const LONGEST_JSON = 2 ** 25 - 64;

const READERS = {
  npy: api.load,
  npz: api.loadAll,
  safetensors: api.loadAll,
  onnx: api.loadOnnx,
  tuning: (path: string) => api.importTuning(readFileSync(path, 'utf8')),
};
type Kind = keyof typeof READERS;

const megabytes = (count: number) => api.ones([count * 250_000]);
const many = (count: number) =>
  Object.fromEntries(Array.from({ length: count }, (_, at) => [`layer.${at}.weight`, api.tensor([at])]));
const repeated = (part: string): string => `{"a":[${part.repeat(Math.floor(LONGEST_JSON / part.length))}0]}`;
const keys = (): string => `{${Array.from({ length: 3e6 }, (_, at) => `"${at.toString(36)}_":0`)}}`;

function chain(length: number): Uint8Array {
  const writer = new ModelWriter();
  let value = writer.input('x', 'f32', [2]);
  for (let at = 0; at < length; at++) value = writer.op('Relu', [value]);
  writer.output('y', value);
  return writer.bytes();
}

/** An IR version, then a graph of 2^24 bytes that holds nothing but empty nodes. */
const emptyNodes = () => Buffer.concat([Buffer.from('08083a80808008', 'hex'), Buffer.alloc(2 ** 24, '0a00', 'hex')]);

function withBuckets(count: number): string {
  const file = JSON.parse(readFileSync('test/tune/tuning-v1.json.txt', 'utf8'));
  const [device] = file.devices;
  device.buckets = Array.from({ length: count }, (_, at) => ({ ...device.buckets[0], bucket: `bucket ${at}` }));
  return JSON.stringify({ ...file, checksum: hashOfText(JSON.stringify(file.devices)) });
}

/** Linux only. A child inherits the peak that `resourceUsage` gives from its parent. */
const peakKb = (): number => Number(/VmHWM:\s*(\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))?.[1]);

type Case = [kind: Kind, name: string, make: () => Uint8Array | string | Promise<Uint8Array>];

const CASES: Case[] = [
  ...[1, 10].flatMap((scale): Case[] => [
    ['npy', `${20 * scale} MB`, () => api.toBytes(megabytes(20 * scale), 'npy')],
    ...(['npz', 'safetensors'] as const).flatMap((kind): Case[] => [
      [kind, `${20 * scale} MB`, () => api.toBytes({ x: megabytes(20 * scale) }, kind)],
      [kind, `${500 * scale} tensors`, () => api.toBytes(many(500 * scale), kind)],
    ]),
    ['onnx', `${3000 * scale} nodes`, () => chain(3000 * scale)],
    ['tuning', `${100 * scale} steps`, () => withBuckets(100 * scale)],
  ]),
  ['npy', 'claims 40 GB', () => npy("'<f4'", '(100000, 100000)')],
  ...(['safetensors', 'tuning'] as const).flatMap((kind): Case[] => {
    const wrap = kind === 'tuning' ? String : safetensors;
    return [
      [kind, 'endless nesting', () => wrap(repeated('['))],
      [kind, 'endless objects', () => wrap(repeated('{},'))],
      [kind, 'endless keys', () => wrap(keys())],
    ];
  }),
  ['npz', 'endless entries', () => zipOfEmptyEntries(1e6)],
  ['onnx', 'endless nodes', emptyNodes],
];

if (process.argv[2] === '--child') {
  const [kind, path] = process.argv.slice(3) as [Kind, string];
  const [start, before] = [performance.now(), peakKb()];
  const outcome = await READERS[kind](path).then(
    () => 'read',
    (error) => error.message.replace(path, '').slice(0, 70),
  );
  const peakMb = rounded((peakKb() - before) / 1000);
  console.log(JSON.stringify({ ms: rounded(performance.now() - start), peakMb, outcome }));
} else {
  const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-readers-'));
  const path = join(folder, 'file');
  const filters = process.argv.slice(2);
  const rows = [];
  for (const [kind, name, make] of CASES.toSorted(([a], [b]) => a.localeCompare(b))) {
    if (filters.length > 0 && !filters.some((part) => `${kind} ${name}`.includes(part))) continue;
    writeFileSync(path, await make());
    const flags = [...process.execArgv, `--max-old-space-size=${HEAP_CAP_MB}`];
    const env = { ...process.env, RIDGEPOINT_CACHE_DIR: join(folder, `cache-${rows.length}`) };
    const { stdout, status } = spawnSync(process.execPath, [...flags, process.argv[1], '--child', kind, path], { env });
    const result = status === 0 ? JSON.parse(String(stdout)) : { outcome: 'CRASHED' };
    rows.push({ kind, name, fileMb: rounded(statSync(path).size / 1e6), ...result });
    if (status !== 0) process.exitCode = 1;
  }
  rmSync(folder, { recursive: true });
  console.table(rows);
}
