/** Runs one standard operation over and over on one device, through the same path as users' work. */
import { DeviceUnavailableError } from '../core/errors.ts';
import type { Seat } from '../dispatch/seat.ts';
import type { SizedOperation } from '../graph/suite.ts';
import type { Engine } from '../runtime/engine.ts';
import { tensorFunctions } from '../runtime/functions.ts';
import { Handle } from '../runtime/handle.ts';
import { Tensor } from '../runtime/tensor.ts';
import { clampShare, derive, isPresent, type Reading, valueIn } from '../sensors/reading.ts';
import type { ChipReading } from '../sensors/sensors.ts';
import { EXECUTIONS_KEPT, type Execution } from '../tune/history.ts';
import { quantile, Samples } from '../tune/samples.ts';
import type { Sampler } from './sampler.ts';

/** By then the kernel is compiled and the operands are packed. */
const WARM_UP_CALLS = 4;
const LEAST_CALLS = 3;
/** A device this slow gets no more calls than it takes to have one that is warm. */
const SLOW_CALL_MS = 300;

export interface Timing {
  /** The mean and the median call, from asking until the device reports it done. */
  readonly meanMs: number;
  readonly callMs: number;
  /** The median kernel, by the device's own timer. */
  readonly kernelMs: number;
  /** See `effortOf`. */
  readonly effort: number;
  readonly last: Execution;
}

export class Exercise {
  readonly #engine: Engine;
  readonly #operation: SizedOperation;
  readonly #seat: Seat;
  readonly #operands: readonly Tensor[];

  /** The operands stay on the device for as long as `use` runs. */
  static async with<T>(
    engine: Engine,
    seat: Seat,
    operation: SizedOperation,
    size: number,
    use: (exercise: Exercise) => Promise<T>,
  ): Promise<T> {
    const { randn, ready } = tensorFunctions(engine);
    const operands = operation.shapes(size).map((shape, seed) => {
      const values = randn(shape, { seed });
      const pinned = values.to(seat.id);
      values.dispose();
      return pinned;
    });
    try {
      await ready(...operands);
      const exercise = new Exercise(engine, seat, operation, operands);
      for (let call = 0; call < WARM_UP_CALLS; call++) {
        const start = performance.now();
        await exercise.#call();
        if (call > 0 && performance.now() - start > SLOW_CALL_MS) break;
      }
      return await use(exercise);
    } finally {
      for (const operand of operands) operand.dispose();
    }
  }

  private constructor(engine: Engine, seat: Seat, operation: SizedOperation, operands: readonly Tensor[]) {
    this.#engine = engine;
    this.#seat = seat;
    this.#operation = operation;
    this.#operands = operands;
  }

  runFor(durationMs: number, signal?: AbortSignal): Promise<Timing> {
    const end = performance.now() + durationMs;
    return this.#runUntil(() => performance.now() >= end || signal?.aborted === true);
  }

  /** Also gives the chip's mean draw and its last reading. The work goes on while the sensors are read. */
  async meterFor(
    durationMs: number,
    sampler: Sampler,
    signal?: AbortSignal,
  ): Promise<Timing & { readonly watts: Reading; readonly reading: ChipReading }> {
    const mark = async (): Promise<{ reading: ChipReading; atMs: number }> => {
      let isRead = false;
      const read = sampler.read().then((machine) => {
        isRead = true;
        return { reading: (machine.chipOf(this.#seat) ?? machine.cpu).reading, atMs: performance.now() };
      });
      await this.#runUntil(() => isRead, 0);
      return read;
    };
    const first = await mark();
    const timing = await this.runFor(durationMs, signal);
    const { reading, atMs } = await mark();
    const counted = derive(
      reading.energyJoules,
      (joules) => (1000 * (joules - (valueIn(first.reading.energyJoules) ?? 0))) / (atMs - first.atMs),
    );
    return { ...timing, reading, watts: isPresent(counted) ? counted : reading.watts };
  }

  async #call(): Promise<void> {
    const nodes = this.#operands.map((operand) => Handle.nodeOf('benchmark', operand, this.#engine));
    const result = new Tensor(this.#engine, this.#operation.build(...nodes));
    try {
      await result.ready();
    } finally {
      result.dispose();
    }
  }

  async #runUntil(isDone: () => boolean, leastCalls = LEAST_CALLS): Promise<Timing> {
    const seat = this.#seat;
    const [start, { launches, busyMs, effortMs }] = [performance.now(), seat];
    const callTimes = new Samples(EXECUTIONS_KEPT);
    let [calls, end] = [0, start];
    do {
      await this.#call();
      const callStart = end;
      end = performance.now();
      callTimes.add(end - callStart);
    } while (++calls < leastCalls || !isDone());
    // Pinned work still moves when its device has no kernel for it, or fails.
    if (seat.launches - launches < calls)
      throw new DeviceUnavailableError(`benchmark: ${seat.id} cannot run this case`);
    const runs = this.#engine.history
      .list()
      .filter(({ device }) => device === seat.id)
      .slice(-calls);
    const last = runs[runs.length - 1];
    const times = runs.flatMap(({ measuredMs, workload }) => (workload === last.workload ? (measuredMs ?? []) : []));
    const meanMs = (end - start) / calls;
    return {
      meanMs,
      // A browser's clock is too coarse for a short call.
      callMs: callTimes.median() || meanMs,
      kernelMs: quantile(times, 0.5) || last.predictedMs,
      effort: clampShare((seat.effortMs - effortMs) / (seat.busyMs - busyMs) || 0),
      last,
    };
  }
}
