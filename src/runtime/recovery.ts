/** What follows a failed execution: another try, here or elsewhere, or the error. */
import { DataLostError, DeviceError, DeviceLostError, OutOfMemoryError } from '../core/errors.ts';
import { nextTurn } from '../core/pacing.ts';
import { culpritOf } from '../memory/traffic.ts';
import type { Execution } from './execution.ts';
import type { Installation } from './installation.ts';
import type { Request } from './request.ts';

/** A device that reopens and fails again each time must not be tried for ever. */
const MAX_FAILOVERS = 8;

/** Resolves if the evaluation is worth another try. */
export async function recover(
  { fleet, tuner, options }: Installation,
  execution: Execution,
  request: Request,
  error: unknown,
): Promise<void> {
  execution.release();
  request.isDelivering = false;
  if (error instanceof OutOfMemoryError && !request.needsRoom) {
    request.needsRoom = true;
    return;
  }
  const { suspect, decision } = execution;
  // Another evaluation may have found the device lost, which took this one's intermediate results with it.
  const gone = error instanceof DataLostError ? decision.seats.find(({ space }) => space.isGone) : undefined;
  const device = gone?.device ?? culpritOf(error) ?? suspect?.station.device;
  const seat = [...decision.seats, ...fleet.seats].find((candidate) => candidate.device === device);
  const isFault = error instanceof DeviceError || error instanceof DeviceLostError;
  if (!seat || !(isFault || gone || error instanceof OutOfMemoryError) || request.excluded?.includes(seat)) throw error;
  // A queued kernel's fault surfaces later, so any tuned kernel of this evaluation may be the cause.
  const suspects =
    error instanceof DeviceLostError ? decision.bindings.filter(({ station }) => station === seat) : [suspect];
  const wasTuned = isFault && suspects.filter((binding) => binding?.demote()).length > 0;
  if (wasTuned) void tuner.save();
  if (wasTuned && error instanceof DeviceError) return nextTurn();
  if (isFault) fleet.report(seat, error);
  if (options.deterministic) throw error;
  request.failure = error as Error;
  request.excluded = [...(request.excluded ?? []), seat];
  if (request.excluded.length > MAX_FAILOVERS) throw error;
}
