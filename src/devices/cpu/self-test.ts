/**
 * On a platform where native code has not been run before, a mistake in it would take the user's process down. So it
 * runs first in a child process: CPUID alone, and then a kernel that needs every register, on two threads.
 */
import { execFile } from 'node:child_process';
import { createHash } from 'node:crypto';
import { promises as fs } from 'node:fs';
import { createRequire } from 'node:module';
import { hostname, release } from 'node:os';
import { join } from 'node:path';
import { emitX86, X86_DIALECT } from '../../emit/x86/emit.ts';
import { Builder } from '../../ir/builder.ts';
import type { Kernel } from '../../ir/kernel.ts';
import type { Koffi } from '../library.ts';
import { HOST_CONVENTION } from './code-memory.ts';
import { emitLeader, emitWorker, SLOT, SLOT_BYTES, STATE } from './pool-code.ts';
import { bindSystem, type System } from './system.ts';

const TIME_LIMIT_MS = 20_000;
const TASKS = 64;
/** More than there are vector registers, so that the kernel has a stack frame. */
const SUMS = 40;
const ROUNDS = 1000;

/** What the child is sent: one function to call with a scratch page, or a kernel, a leader and a worker. */
interface Trial {
  readonly codes: readonly (readonly number[])[];
  readonly job?: {
    readonly tasks: number;
    readonly expected: readonly number[];
    readonly slotBytes: number;
    readonly fields: typeof SLOT;
    readonly stopped: number;
  };
}

/** Resolves once this code has returned safely in another process, now or on an earlier run. */
export function tryCode(code: Uint8Array, cacheDir: string | undefined): Promise<void> {
  return passOnce({ codes: [[...code]] }, cacheDir);
}

export function tryKernels(vectorBytes: 32 | 64, cacheDir: string | undefined): Promise<void> {
  const kernel = emitX86(trialKernel(vectorBytes / 4), { vectorBytes, convention: HOST_CONVENTION });
  const codes = [kernel, emitLeader(HOST_CONVENTION), emitWorker(HOST_CONVENTION)].map((code) => [...code]);
  const expected = Array.from({ length: TASKS }, (_, task) => (task * ROUNDS * SUMS * (SUMS - 1)) / 2);
  return passOnce(
    { codes, job: { tasks: TASKS, expected, slotBytes: SLOT_BYTES, fields: SLOT, stopped: STATE.stopped } },
    cacheDir,
  );
}

function trialKernel(lanes: number): Kernel {
  const builder = new Builder(X86_DIALECT);
  const task = builder.builtin('groupX');
  const factor = task.convert('i32').splat(lanes);
  const sums = Array.from({ length: SUMS }, () => builder.variable(factor.like(0)));
  builder.loop(0, ROUNDS, 1, () => {
    for (const [weight, sum] of sums.entries()) sum.set(factor.fma(weight, sum));
  });
  const total = sums.reduce((partial, sum) => partial.add(sum), factor.like(0));
  builder.store(builder.buffer('i32', true), task, total.lane(lanes - 1));
  return builder.finish('trial');
}

/** Its text runs in the child, so it may refer to nothing outside itself. */
function runTrial(ffi: Koffi, system: System, { codes, job }: Trial): void {
  const [first, leader, worker] = codes.map((code) => {
    const entry = system.map(code.length);
    system.copy(entry, Uint8Array.from(code));
    if (!system.seal(entry, code.length)) throw new Error('memory cannot be made executable');
    return entry;
  });
  const prototype = ffi.proto('int', ['int64_t', 'int64_t', 'int64_t']);
  const control = system.map(4096);
  if (!job) {
    ffi.decode(BigInt(first), prototype)(control, 0, 0);
    process.stdout.write('passed');
    return;
  }
  const write = (address: number, ...values: number[]): void =>
    system.copy(address, BigInt64Array.from(values, BigInt));
  const slot = control + 2 * job.slotBytes;
  const semaphore = system.createSemaphore(slot + job.fields.semaphoreStorage);
  write(control, ...system.entries);
  write(slot + job.fields.semaphore, semaphore.handle);
  write(slot + job.fields.thread, 1);
  const thread = system.startThread(worker, slot);
  const output = new Int32Array(job.tasks);
  const table = system.map(4096);
  system.copy(table, Float64Array.of(first, job.tasks, 2, 5, Number(ffi.address(output))));
  const lead = ffi.decode(BigInt(leader), prototype);
  const finish = (): void => {
    write(slot + job.fields.state, job.stopped);
    semaphore.post();
    thread?.join();
    process.stdout.write(output.join() === job.expected.join() ? 'passed' : 'it gave wrong results');
  };
  // The delay lets the worker fall asleep, so that waking it is tried too.
  setTimeout(() => {
    if (lead(control, table, 0) === 1) finish();
    else lead.async(control, 0, Number.MAX_SAFE_INTEGER, finish);
  }, 5);
}

async function passOnce(trial: Trial, cacheDir: string | undefined): Promise<void> {
  const koffi = createRequire(import.meta.url).resolve('koffi');
  // Bundlers that keep function names wrap each function in a call to `__name`.
  const script = `const __name = (value) => value, ffi = require(${JSON.stringify(koffi)});
    (${runTrial})(ffi, (${bindSystem})(ffi), ${JSON.stringify(trial)});`;
  const identity = createHash('sha256').update([hostname(), release(), process.execPath, script].join('\n'));
  const record = cacheDir && join(cacheDir, `self-test-${identity.digest('hex').slice(0, 16)}.passed`);
  if (record && (await fs.stat(record).catch(() => undefined))) return;
  const verdict = await runChild(script);
  if (verdict !== 'passed') throw new Error(`it failed a self-test in a child process (${verdict})`);
  if (!cacheDir || !record) return;
  try {
    await fs.mkdir(cacheDir, { recursive: true });
    await fs.writeFile(record, '');
  } catch {
    // With nowhere to remember it, the test runs again in the next process.
  }
}

function runChild(script: string): Promise<string> {
  const env = { ...process.env, NODE_OPTIONS: '', ELECTRON_RUN_AS_NODE: '1' };
  return new Promise((resolve) => {
    const options = { env, timeout: TIME_LIMIT_MS, windowsHide: true };
    const child = execFile(process.execPath, ['--input-type=commonjs', '-'], options, (error, output, complaint) => {
      resolve(
        error ? (/^\w*Error: .*/m.exec(complaint)?.[0] ?? `it ended with ${error.signal ?? error.code}`) : output,
      );
    });
    // A child that dies early closes its input, and is reported by its exit.
    child.stdin?.on('error', () => {}).end(script);
  });
}
