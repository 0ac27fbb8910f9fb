/** Proposes ways to run a plan in parts: to share it among devices, or to fit a device that it is too large for. */
import { BYTES } from '../core/dtype.ts';
import { cutOf, type Direction } from '../graph/cut.ts';
import { cutPlan } from '../graph/cut-plan.ts';
import type { Plan } from '../graph/plan.ts';
import type { Step } from '../graph/step.ts';
import type { Job } from '../tune/binding.ts';
import { workloadOf } from '../tune/workload.ts';
import { type Agenda, agendaOf } from './decision.ts';
import { chipOf, NO_ROOM, type Offer, type Situation } from './offers.ts';

const DIRECTIONS: readonly Direction[] = ['rows', 'columns'];
/** Parts compete for the host's thread and memory, which no prediction counts, so they have to be this much faster. */
export const CUT_PENALTY = 1.15;
/** About what it costs to weigh a plan's cuts. Work that could gain less is not looked at. */
const WEIGHING_MS = { first: 2, perStep: 0.25 };
/** Parts are equal, so unequal devices need several each. One that would not earn a single part is not counted. */
const PARTS_PER_CHIP = 4;
/** Steps under this share of the mean are cut only where they follow others. They add up to no more of the whole. */
const LIGHT_SHARE = 0.1;
/** Of a device's memory, for one tile's inputs and output. The rest is for scratch space and packed forms. */
const TILE_SHARE = 0.5;
const MAX_STEPS = 4096;
const MAX_CUTS_KEPT = 16;

const sum = (values: readonly number[]): number => values.reduce((total, value) => total + value, 0);

/** How many chips could share the work with a gain, judged by computing alone. */
function sharersOf({ plan, offers, takers }: Situation): number {
  const wholeMs = new Map<number, number>();
  offers.forEach(({ seat, quotes, handicap }, index) => {
    const mayTake = (step: number): boolean =>
      takers[step].includes(index) || (quotes[step].refusal === NO_ROOM && plan.steps[step].pin === undefined);
    if (!seat || !quotes.some((_, step) => mayTake(step))) return;
    const chip = chipOf(offers, index);
    wholeMs.set(chip, Math.min(wholeMs.get(chip) ?? Infinity, handicap * sum(quotes.map(({ ms }) => ms))));
  });
  const bestMs = Math.min(...wholeMs.values());
  const useful = [...wholeMs.values()].filter((ms) => ms < 2 * PARTS_PER_CHIP * bestMs);
  const sharedMs = 1 / sum(useful.map((ms) => 1 / ms));
  const weighingMs = WEIGHING_MS.first + WEIGHING_MS.perStep * plan.steps.length;
  return bestMs - CUT_PENALTY * sharedMs > weighingMs ? useful.length : 1;
}

function heavySteps(jobs: readonly Job[]): number[] {
  const work = jobs.map(({ workload }) => workload.flops + workload.bytes);
  const least = (LIGHT_SHARE * sum(work)) / work.length;
  return [...work.keys()].filter((step) => work[step] >= least);
}

/** Where what every part needs is too large itself, leaves most of the room for a cut across to divide that. */
function waysToFit(step: Step, direction: Direction, roomBytes: number): number {
  const cut = cutOf(step, direction, 2);
  if (!cut) return 1;
  const shared = sum(step.inputs.map(({ dtype, length }, at) => (cut.inputPitches[at] ? 0 : length * BYTES[dtype])));
  const spareBytes = Math.max(roomBytes - shared, roomBytes / 4);
  return Math.min(Math.ceil((workloadOf(step).memoryBytes - shared) / spareBytes), cut.extent);
}

/** Cuts in each direction in turn, for as long as steps are too large. */
function tile(whole: Plan, directions: readonly Direction[], roomBytes: number): Plan | undefined {
  let plan = whole;
  for (const direction of directions) {
    const { steps } = plan;
    const seeds = [...steps.keys()].filter((step) => workloadOf(steps[step].step).memoryBytes > roomBytes);
    const ways = Math.max(...seeds.map((seed) => waysToFit(steps[seed].step, direction, roomBytes)));
    if (ways > 1 && ways * steps.length <= MAX_STEPS) plan = cutPlan(plan, { direction, ways, seeds }) ?? plan;
  }
  return plan === whole ? undefined : { ...plan, isTiled: true };
}

/** The sizes of tile for the devices that would be faster at a step than any that has room for it. */
function tileSizesOf({ offers, takers, plan }: Situation): Set<number> {
  const wouldWin = ({ quotes, avoidance }: Offer): boolean =>
    quotes.some(({ refusal, ms }, step) => {
      const rivals = takers[step].map((taker) => offers[taker]).filter(({ seat }) => seat);
      const isFaster = !avoidance && rivals.every((rival) => CUT_PENALTY * ms < rival.quotes[step].ms);
      return refusal === NO_ROOM && (isFaster || rivals.length === 0 || plan.steps[step].pin !== undefined);
    });
  // A power of two, since the room changes with what other processes hold.
  const sizeOn = ({ roomBytes, seat }: Offer): number =>
    2 ** Math.floor(Math.log2(Math.min(TILE_SHARE * roomBytes, seat?.device.info.maxBufferBytes ?? Infinity)));
  return new Set(offers.filter(wouldWin).map(sizeOn));
}

/** Makes each only once, and only when it is asked for. */
export function* cutsOf(agenda: Agenda, situation: Situation): Generator<Agenda> {
  const { plan, jobs } = situation;
  const proposals = new Map<string, () => Plan | undefined>();
  const sharers = sharersOf(situation);
  const counts = sharers > 1 ? [sharers, PARTS_PER_CHIP * sharers] : [];
  for (const direction of DIRECTIONS) {
    for (const ways of counts.filter((count) => count * jobs.length <= MAX_STEPS))
      proposals.set(`${direction} ${ways}`, () => cutPlan(plan, { direction, ways, seeds: heavySteps(jobs) }));
    const directions = direction === DIRECTIONS[0] ? DIRECTIONS : DIRECTIONS.toReversed();
    for (const bytes of tileSizesOf(situation))
      proposals.set(`${direction} in ${bytes} bytes`, () => tile(plan, directions, bytes));
  }
  for (const [name, make] of proposals) {
    agenda.cuts ??= new Map();
    if (!agenda.cuts.has(name)) {
      if (agenda.cuts.size >= MAX_CUTS_KEPT) agenda.cuts.clear();
      const cut = make();
      agenda.cuts.set(name, cut && agendaOf(cut));
    }
    const cut = agenda.cuts.get(name);
    if (cut) yield cut;
  }
}
