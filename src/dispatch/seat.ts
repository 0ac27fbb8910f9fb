import { Samples } from '../tune/samples.ts';
import { Station } from '../tune/station.ts';

/** A station with the dispatcher's view of it: how loaded it is, and whether to trust it. */
export class Seat extends Station {
  /** The predicted time of the evaluations in flight on it. */
  queuedMs = 0;
  /** How long other processes make a launch wait, by the latest probes; 0 when it is ours alone. */
  contentionMs = 0;
  /** Whether each recent evaluation took far longer than predicted, as 1 or 0. */
  readonly overruns = new Samples(3);
  /** The part of its busy time that an energy counter has covered, and what the chip drew in it. */
  readonly metered = { busyMs: 0, joules: 0 };
  lastProbedAt = -Infinity;
  /** Failures with no success between them. */
  failures = 0;
  quarantinedUntil = 0;
}
