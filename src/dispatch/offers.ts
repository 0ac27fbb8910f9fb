/** Gathers what each device, open or not, would charge for a plan, as the plain data that placement works on. */
import { shareChip } from '../devices/chip.ts';
import type { Plan } from '../graph/plan.ts';
import { keptSlice } from '../memory/parts.ts';
import type { Storage } from '../memory/storage.ts';
import { type Binding, type Job, OVERHEAD_MS } from '../tune/binding.ts';
import type { Knowledge } from '../tune/knowledge.ts';
import type { Prediction } from '../tune/model.ts';
import { effortOf, estimatedProfile, type Profile, rooflineMs } from '../tune/profile.ts';
import { type Conditions, type PowerDraw, powerOf, type ThermalState, wattsAt } from './conditions.ts';
import type { Backend, Fleet } from './fleet.ts';
import { HOST_MEMORY, type Problem, type Site } from './placement.ts';
import type { Seat } from './seat.ts';

/** A warm device has to be this much faster to be chosen. */
const ELEVATED_PENALTY = 1.5;
/** A card that another process is using gives each about half of its time. */
const CONTENDED_SLOWDOWN = 2;
/** From this on, other clients' use of a machine is worth a mention. */
const NOTABLE_LOAD = 0.1;
const MOST_STAGING_CORES = 8;
/** Until a device has compiled something. */
const ASSUMED_COMPILE_MS = { host: 1, other: 20 };

const NO_KERNEL = 'it has no kernel for this step';
export const NO_ROOM = 'the step does not fit in its memory or its largest buffer';

export interface Quote {
  readonly binding: Binding | undefined;
  readonly ms: number;
  readonly effort: number;
  /** Why the device cannot or should not take the step. */
  readonly refusal: string | undefined;
}

export interface Offer {
  readonly id: string;
  /** One of these two is set. */
  readonly seat?: Seat;
  readonly backend?: Backend;
  readonly profile: Profile;
  readonly power: PowerDraw;
  /** What its times are multiplied by, and the reasons. */
  readonly handicap: number;
  readonly notes: readonly string[];
  /** Why it is used only for steps that nothing else can take. */
  readonly avoidance: string | undefined;
  /** The most memory that a step may need. */
  readonly roomBytes: number;
  /** By step. */
  readonly quotes: readonly Quote[];
}

export function predictionOf({ seat, profile, quotes }: Offer, step: number): Prediction {
  const { binding, ms } = quotes[step];
  if (seat && binding) return { ...binding.predict(), ms };
  return { ms, intervalMs: null, confidence: 0, basis: profile.source === 'estimate' ? 'estimate' : 'regression' };
}

function refusalOf(seat: Seat, binding: Binding, bytes: readonly number[], roomBytes: number): string | undefined {
  if (!binding.candidate) return NO_KERNEL;
  if (seat.space.device && Math.max(...bytes) > seat.device.info.maxBufferBytes) return NO_ROOM;
  return binding.job.workload.memoryBytes > roomBytes ? NO_ROOM : undefined;
}

/** The host's limit is enforced when memory is asked for, since everything passes through it. */
function roomOn({ space }: Seat, freeBytes: number): number {
  return space.device ? Math.min(space.limitBytes, freeBytes + space.usedBytes + space.pooledBytes) : Infinity;
}

/** A device on another machine brings its own word of its heat and load. */
function standingOf(seat: Seat, sensed: ThermalState | undefined): Pick<Offer, 'handicap' | 'notes' | 'avoidance'> {
  const network = seat.device.network?.();
  const { thermal = sensed, othersLoad = 0 } = network?.worker ?? {};
  const [isWarm, isContended] = [thermal === 'elevated', seat.contentionMs > 0];
  const thoseThatHold = (states: Record<string, boolean>): string[] => Object.keys(states).filter((key) => states[key]);
  const [avoidance] = thoseThatHold({
    'it failed recently': seat.quarantinedUntil > performance.now(),
    'it is not answering': network?.quality === 'unavailable',
    'it is too hot': thermal === 'critical',
  });
  const notes = thoseThatHold({
    'running warm': isWarm,
    'busy with another process': isContended,
    'busy with other clients': othersLoad > NOTABLE_LOAD,
  });
  const slowdown = 1 + (CONTENDED_SLOWDOWN - 1) * (isContended ? 1 : othersLoad);
  return { handicap: (isWarm ? ELEVATED_PENALTY : 1) * slowdown, notes, avoidance };
}

export function seatOffer(seat: Seat, plan: Plan, bindings: readonly Binding[], conditions: Conditions): Offer {
  const { info } = seat.device;
  const chip = conditions.chips[info.id];
  const roomBytes = roomOn(seat, chip?.freeBytes ?? Infinity);
  const quotes = bindings.map((binding, step): Quote => {
    const { inputs, output } = plan.steps[step];
    const bytes = [output, ...inputs].map((buffer) => plan.bytes[buffer]);
    const refusal = refusalOf(seat, binding, bytes, roomBytes);
    return { binding, ms: binding.expectedMs, effort: binding.effort, refusal };
  });
  const { id, profile } = seat;
  return {
    id,
    seat,
    profile,
    power: powerOf(info, profile, conditions),
    ...standingOf(seat, chip?.thermal),
    roomBytes,
    quotes,
  };
}

/** A closed device is judged by what an earlier process measured, or else by an estimate. */
export function backendOffer(
  backend: Backend,
  jobs: readonly Job[],
  knowledge: Knowledge,
  conditions: Conditions,
  fleet: Fleet,
): Offer {
  const known = knowledge.latest(backend.kind);
  const profile = known?.profile ?? estimatedProfile(backend.kind);
  const quotes = jobs.map(({ step, workload }): Quote => {
    const ms = known?.model.predictMs(profile, workload, undefined) ?? rooflineMs(profile, workload);
    const refusal = fleet.mayTake(backend, step) ? undefined : NO_KERNEL;
    return { binding: undefined, ms, effort: effortOf(profile, workload, ms), refusal };
  });
  const power = powerOf(undefined, profile, conditions);
  const standing = { handicap: 1, notes: ['not open'], avoidance: undefined, roomBytes: Infinity };
  return { id: backend.kind, backend, profile, power, ...standing, quotes };
}

export interface Situation {
  readonly plan: Plan;
  readonly jobs: readonly Job[];
  readonly offers: readonly Offer[];
  /** By step: the offers that may take it. */
  readonly takers: readonly (readonly number[])[];
  /** By position in `plan.leaves`. */
  readonly leaves: readonly Storage[];
  readonly readsBack: boolean;
  readonly budgetWatts: number;
}

const isHost = ({ seat }: Offer): boolean => seat?.device.info.chip === 'host';

/** The first offer on the same chip. */
export function chipOf(offers: readonly Offer[], index: number): number {
  const info = offers[index].seat?.device.info;
  return info ? offers.findIndex(({ seat }) => seat && shareChip(seat.device.info, info)) : index;
}

/** Whether moving it once would serve later evaluations too. */
export function isLasting({ uses, isComputed }: Storage): boolean {
  return uses > 0 || isComputed;
}

/**
 * `inTheLongRun` leaves out what is paid only once: opening devices, compiling kernels and moving lasting tensors.
 */
export function problemOf(
  { plan, offers, takers, leaves, readsBack, budgetWatts }: Situation,
  inTheLongRun: boolean,
): Problem {
  const host = offers.find(isHost);
  const cores = host?.seat?.device.info.hardware.computeUnits ?? 1;
  const coreWatts = host ? (host.power.busyWatts - host.power.idleWatts) / cores : 0;
  const sites = offers.map(
    ({ seat, profile }, index): Site => ({
      chip: chipOf(offers, index),
      memory: seat && !seat.space.device ? HOST_MEMORY : 2 << index,
      waitMs: seat ? seat.queuedMs + seat.contentionMs : inTheLongRun ? 0 : profile.openMs,
      finishMs: profile.finishMs,
      upload: profile.upload,
      download: profile.download,
      stagingCores: seat?.device.network ? 1 : Math.min(cores, MOST_STAGING_CORES),
    }),
  );

  const runMs = takers.map((able, step) =>
    offers.map(({ seat, profile, quotes, handicap }, index) => {
      if (!able.includes(index)) return Infinity;
      const assumedMs = ASSUMED_COMPILE_MS[seat?.device.info.chip === 'host' ? 'host' : 'other'];
      const compileMs = inTheLongRun || quotes[step].binding?.routine ? 0 : (seat?.compileTimes.median() ?? assumedMs);
      return OVERHEAD_MS + Math.max(quotes[step].ms, profile.launchMs) * handicap + compileMs;
    }),
  );

  const resident = plan.bytes.map(() => 0);
  const memoriesOf = (storage: Storage): number => {
    const isOnHost = storage.own !== undefined || storage.residence?.copies.some(({ block }) => !block.space.device);
    const held = offers.reduce(
      (mask, { seat }, index) => (seat && storage.bufferOn(seat.space) ? mask | sites[index].memory : mask),
      0,
    );
    return held | (isOnHost || held === 0 ? HOST_MEMORY : 0);
  };
  leaves.forEach((storage, leaf) => {
    resident[plan.leaves[leaf]] = inTheLongRun && isLasting(storage) ? -1 : memoriesOf(storage);
  });
  for (const [buffer, { whole, region, isSlice }] of plan.isTiled ? [] : (plan.parts ?? [])) {
    const leaf = isSlice ? leaves[plan.leaves.indexOf(whole)] : undefined;
    const kept = keptSlice(leaf, region);
    resident[buffer] = inTheLongRun && leaf?.uses ? -1 : kept ? memoriesOf(kept) : 0;
  }

  const roots = plan.results.filter(({ node }) => plan.sketches[node].isRoot);
  const idleWatts = offers.reduce(
    (sum, { seat, power }, index) => sum + (seat && sites[index].chip === index ? power.idleWatts : 0),
    0,
  );
  const readBack = readsBack ? roots.map(({ buffer }) => buffer) : [];
  // One core of the host waits on whatever runs elsewhere.
  const runWatts = takers.map((_, step) =>
    offers.map(
      (offer) =>
        wattsAt(offer.power, offer.quotes[step].effort) - offer.power.idleWatts + (isHost(offer) ? 0 : coreWatts),
    ),
  );
  const { steps, bytes, parts, isTiled } = plan;
  const energy = { runWatts, coreWatts, idleWatts, budgetWatts };
  return { sites, steps, runMs, bytes, parts, isTiled, resident, readBack, ...energy };
}
