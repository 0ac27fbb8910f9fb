/**
 * The thread pool's machine code, so that no task, hand-over or wait passes through JavaScript.
 *
 * For each launch of a job, the leader (thread 0) deals every thread one run of consecutive tasks. A thread claims from
 * its own run first, which keeps the same data on the same core from launch to launch, and then from the others'.
 * The launch is offered down a tree, so that waking sleepers is shared out too. When no task is left, the leader takes
 * back the offers that nobody took up and waits for the rest: it never waits for a thread that has not started.
 *
 *     idle ──offer──▶ offered ──worker──▶ working ──worker──▶ idle ──after spinning──▶ asleep ──offer──▶ offered
 */
import { at, Label, type Memory, NONE, R12, R13, R14, R15, RAX, RBP, RBX, RCX } from '../../emit/x86/assembler.ts';
import type { Convention } from '../../emit/x86/convention.ts';
import { BARE, CONDITION, FLOAT, X86 } from '../../emit/x86/encodings.ts';
import { Handwritten } from '../../emit/x86/handwritten.ts';
import { RECORD } from '../host/job.ts';
import type { ThreadExit } from './system.ts';

/** Two cache lines, since processors fetch them in pairs. The control block is one such unit and then one per thread. */
export const SLOT_BYTES = 128;
/** Byte offsets in a thread's slot. */
export const SLOT = {
  state: 0,
  nextTask: 8,
  endTask: 16,
  semaphore: 24,
  thread: 32,
  handle: 40,
  semaphoreStorage: 64,
} as const;
export const STATE = { idle: 0, offered: 1, working: 2, asleep: 3, stopped: 4 } as const;
/** The time-stamp counter runs within a factor of two of this, which is close enough for time limits. */
export const TICKS_PER_MS = 2_500_000;

/** How long an idle worker spins: longer saves wake-ups between launches, shorter saves energy and other work's time. */
const SPIN_TICKS = 0.25 * TICKS_PER_MS;
/** Rounds that the leader spins for a worker before it lets other threads have its core, in case the worker needs it. */
const SPINS_BEFORE_YIELD = 2000;
const FAN_OUT = 4;

/** Registers that calls keep. */
const [CONTROL, THREAD, OTHER, OTHER_SLOT, REMAINING, SPARE] = [RBX, R12, R13, RBP, R14, R15];
/** The control block starts with `System.entries`. The last two fields are the leader's own, on another cache line. */
const [WAIT, POST, YIELD, ENTRY, BLOCK, THREADS, CURRENT, DEADLINE] = [0, 8, 16, 24, 32, 40, 64, 72].map((offset) =>
  at(CONTROL, offset),
);

function field(record: number, name: keyof typeof RECORD): Memory {
  return at(record, 8 * RECORD[name]);
}

/** `run(job)`: every task of the job, on the calling thread. */
export function emitInlineRunner(convention: Convention): Uint8Array {
  const code = new Handwritten(convention);
  const [record, task, tasks, block] = [RBX, R12, R13, R14];
  const [recordDone, done] = [new Label(), new Label()];
  code.load(record, code.arguments[0]);
  const nextRecord = code.bind();
  code.op(X86.vcvttsd2si, SPARE, field(record, 'size'));
  code.jumpWhen(SPARE, 'eq', { value: 0 }, done);
  code.op(X86.vcvttsd2si, tasks, field(record, 'tasks'));
  code.op(X86.lea, block, field(record, 'block'));
  code.op(X86.xor, task, task);
  const nextTask = code.bind();
  code.jumpWhen(task, 'ge', tasks, recordDone);
  code.op(X86.vcvttsd2si, RAX, field(record, 'entry'));
  code.call(RAX, block, task, { value: 0 });
  code.op(X86.lea, task, at(task, 1));
  code.jump(nextTask);
  code.bind(recordDone);
  code.op(X86.lea, record, at(record, 0, SPARE, 8));
  code.jump(nextRecord);
  code.bind(done);
  code.return(0);
  return code.finish();
}

/** `lead(control, job, ticks)`: starts the job, or goes on with the last if `job` is 0. Gives 1 when done, and 0 when time is up. */
export function emitLeader(convention: Convention): Uint8Array {
  const code = new Handwritten(convention);
  const [resume, outOfTime, done] = [new Label(), new Label(), new Label()];
  code.load(CONTROL, code.arguments[0]);
  code.load(SPARE, code.arguments[1]);
  code.load(OTHER, code.arguments[2]);
  code.op(X86.xor, THREAD, THREAD);
  code.readClock();
  code.op(X86.lea, RAX, at(RAX, 0, OTHER));
  code.store(DEADLINE, RAX);
  code.jumpWhen(SPARE, 'eq', { value: 0 }, resume);

  const nextRecord = code.bind();
  code.op(X86.vcvttsd2si, RAX, field(SPARE, 'size'));
  code.jumpWhen(RAX, 'eq', { value: 0 }, done);
  dealTasks(code, SPARE);
  offerToChildren(code);
  code.bind(resume);
  const checkTime = (): void => {
    code.readClock();
    code.jumpWhen(RAX, 'ge', DEADLINE, outOfTime);
  };
  claimTasks(code, checkTime);
  awaitWorkers(code, checkTime);
  code.load(SPARE, CURRENT);
  code.op(X86.vcvttsd2si, RAX, field(SPARE, 'size'));
  code.op(X86.lea, SPARE, at(SPARE, 0, RAX, 8));
  code.jump(nextRecord);

  code.bind(outOfTime);
  code.return(0);
  code.bind(done);
  code.return(1);
  return code.finish();
}

/** `work(slot)`: the whole life of a pool thread. */
export function emitWorker(convention: Convention): Uint8Array {
  const code = new Handwritten(convention);
  const [state, sleepAt] = [at(SPARE, SLOT.state), REMAINING];
  const [accept, stop] = [new Label(), new Label()];
  code.load(SPARE, code.arguments[0]);
  code.load(THREAD, at(SPARE, SLOT.thread));
  code.op(X86.imulImmediate, RAX, THREAD, -SLOT_BYTES);
  code.op(X86.lea, CONTROL, at(SPARE, -SLOT_BYTES, RAX));

  const idle = code.bind();
  code.readClock();
  code.op(X86.lea, sleepAt, at(RAX, SPIN_TICKS));
  const spin = code.bind();
  code.load(RAX, state);
  code.jumpWhen(RAX, 'eq', { value: STATE.offered }, accept);
  code.jumpWhen(RAX, 'eq', { value: STATE.stopped }, stop);
  code.bare(BARE.pause);
  code.readClock();
  code.jumpWhen(RAX, 'lt', sleepAt, spin);
  changeState(code, state, STATE.idle, STATE.asleep);
  // It is marked asleep already if a signal cut its last wait short.
  code.load(RAX, state);
  code.jumpWhen(RAX, 'ne', { value: STATE.asleep }, idle);
  code.call(WAIT, at(SPARE, SLOT.semaphore), { value: -1 });
  code.jump(idle);

  code.bind(accept);
  changeState(code, state, STATE.offered, STATE.working);
  code.jumpIf(CONDITION.ne, idle);
  offerToChildren(code);
  claimTasks(code, () => {});
  code.store(state, { value: STATE.idle });
  code.jump(idle);

  code.bind(stop);
  code.return(0);
  return code.finish();
}

/**
 * `dismiss(control)`: ends every pool thread, for a JavaScript worker that exits or is terminated without closing the
 * device. The handle in the leader's slot is the key that registered this function.
 */
export function emitDismissal(convention: Convention, threads: number, { entries }: ThreadExit): Uint8Array {
  const code = new Handwritten(convention);
  const done = new Label();
  code.load(CONTROL, code.arguments[0]);
  code.op(X86.xor, OTHER, OTHER);
  const nextWorker = code.bind();
  code.op(X86.lea, OTHER, at(OTHER, 1));
  code.jumpWhen(OTHER, 'ge', { value: threads }, done);
  findSlot(code, OTHER_SLOT, OTHER);
  code.load(SPARE, at(OTHER_SLOT, SLOT.handle));
  code.jumpWhen(SPARE, 'eq', { value: 0 }, nextWorker);
  code.store(at(OTHER_SLOT, SLOT.state), { value: STATE.stopped });
  code.call(POST, at(OTHER_SLOT, SLOT.semaphore));
  code.call({ value: entries.join }, SPARE, { value: 0 });
  code.jump(nextWorker);
  code.bind(done);
  code.call({ value: entries.deleteKey }, at(CONTROL, SLOT_BYTES + SLOT.handle));
  code.return(0);
  return code.finish();
}

function findSlot(code: Handwritten, slot: number, thread: number): void {
  code.op(X86.imulImmediate, slot, thread, SLOT_BYTES);
  code.op(X86.lea, slot, at(CONTROL, SLOT_BYTES, slot));
}

/** Leaves the flags equal if the state was `from`, and in rax the state that it found. */
function changeState(code: Handwritten, state: Memory, from: number, to: number): void {
  code.load(RAX, { value: from });
  code.load(RCX, { value: to });
  code.atomic(X86.cmpxchg, RCX, state);
}

/** Thread t gets the tasks from ⌊tasks × t / threads⌋ on. */
function dealTasks(code: Handwritten, record: number): void {
  code.store(CURRENT, record);
  code.op(X86.vcvttsd2si, RAX, field(record, 'entry'));
  code.store(ENTRY, RAX);
  code.op(X86.lea, RAX, field(record, 'block'));
  code.store(BLOCK, RAX);
  code.op(X86.vcvttsd2si, REMAINING, field(record, 'threads'));
  code.store(THREADS, REMAINING);
  code.op(X86.xor, OTHER, OTHER);
  code.op(X86.xor, RAX, RAX);
  const nextThread = code.bind();
  findSlot(code, OTHER_SLOT, OTHER);
  code.store(at(OTHER_SLOT, SLOT.nextTask), RAX);
  code.op(X86.lea, OTHER, at(OTHER, 1));
  code.emit(X86.vcvtsi2sd, 16, 0, 1, OTHER);
  code.emit(FLOAT.vmul.sd, 16, 0, 0, field(record, 'tasks'));
  code.emit(FLOAT.vdiv.sd, 16, 0, 0, field(record, 'threads'));
  code.op(X86.vcvttsd2si, RAX, 0);
  code.store(at(OTHER_SLOT, SLOT.endTask), RAX);
  code.jumpWhen(OTHER, 'lt', REMAINING, nextThread);
}

function offerToChildren(code: Handwritten): void {
  const [lastChild, done] = [REMAINING, new Label()];
  code.op(X86.imulImmediate, OTHER, THREAD, FAN_OUT);
  code.op(X86.lea, lastChild, at(OTHER, FAN_OUT));
  const nextChild = code.bind();
  code.op(X86.lea, OTHER, at(OTHER, 1));
  code.jumpWhen(OTHER, 'gt', lastChild, done);
  code.jumpWhen(OTHER, 'ge', THREADS, done);
  findSlot(code, OTHER_SLOT, OTHER);
  code.load(RAX, { value: STATE.offered });
  code.op(X86.xchg, RAX, at(OTHER_SLOT, SLOT.state));
  code.jumpWhen(RAX, 'ne', { value: STATE.asleep }, nextChild);
  code.call(POST, at(OTHER_SLOT, SLOT.semaphore), { value: 1 }, { value: 0 });
  code.jump(nextChild);
  code.bind(done);
}

function claimTasks(code: Handwritten, beforeClaim: () => void): void {
  const [nextTask, endTask] = [at(OTHER_SLOT, SLOT.nextTask), at(OTHER_SLOT, SLOT.endTask)];
  const [exhausted, done] = [new Label(), new Label()];
  code.load(OTHER, THREAD);
  code.load(REMAINING, THREADS);
  const nextRun = code.bind();
  findSlot(code, OTHER_SLOT, OTHER);
  const claim = code.bind();
  // Looking first leaves an exhausted run's cache line shared.
  code.load(RAX, nextTask);
  code.jumpWhen(RAX, 'ge', endTask, exhausted);
  beforeClaim();
  code.load(RAX, { value: 1 });
  code.atomic(X86.xadd, RAX, nextTask);
  code.jumpWhen(RAX, 'ge', endTask, exhausted);
  code.call(ENTRY, BLOCK, RAX, THREAD);
  code.jump(claim);
  code.bind(exhausted);
  code.op(X86.subImmediate, NONE, REMAINING, 1);
  code.jumpIf(CONDITION.eq, done);
  code.op(X86.lea, OTHER, at(OTHER, 1));
  code.jumpWhen(OTHER, 'lt', THREADS, nextRun);
  code.op(X86.xor, OTHER, OTHER);
  code.jump(nextRun);
  code.bind(done);
}

/** In order of thread, so that a parent has made its offers, or never will, by the time its children are looked at. */
function awaitWorkers(code: Handwritten, whileWaiting: () => void): void {
  const state = at(OTHER_SLOT, SLOT.state);
  const [notOffered, done] = [new Label(), new Label()];
  code.op(X86.xor, OTHER, OTHER);
  code.load(REMAINING, { value: SPINS_BEFORE_YIELD });
  const nextWorker = code.bind();
  code.op(X86.lea, OTHER, at(OTHER, 1));
  code.jumpWhen(OTHER, 'ge', THREADS, done);
  findSlot(code, OTHER_SLOT, OTHER);
  const look = code.bind();
  code.load(RAX, state);
  code.jumpWhen(RAX, 'ne', { value: STATE.offered }, notOffered);
  changeState(code, state, STATE.offered, STATE.idle);
  code.bind(notOffered);
  code.jumpWhen(RAX, 'ne', { value: STATE.working }, nextWorker);
  whileWaiting();
  code.bare(BARE.pause);
  code.op(X86.subImmediate, NONE, REMAINING, 1);
  code.jumpIf(CONDITION.gt, look);
  code.call(YIELD);
  code.jump(look);
  code.bind(done);
}
