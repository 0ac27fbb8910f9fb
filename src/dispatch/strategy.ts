/** What "best" means: weights on time, energy and memory, each counted relative to the best that any placement gets. */
import { ArgumentError } from '../core/errors.ts';
import type { Conditions } from './conditions.ts';

export const STRATEGIES = ['auto', 'latency', 'throughput', 'energy', 'memory', 'balanced'] as const;

export interface Weights {
  readonly time?: number;
  readonly energy?: number;
  readonly memory?: number;
}

export type Strategy = (typeof STRATEGIES)[number] | Weights;

export interface Objective extends Required<Weights> {
  /** Time means how long devices are kept busy, and not how long the caller waits. */
  readonly forThroughput: boolean;
  /** The strategy in words, with whatever made `auto` lean. */
  readonly description: string;
}

/** Breaks ties between placements that use the same energy or memory. */
const TIE_BREAK = 0.01;
const NAMED: Record<Exclude<Strategy, Weights>, Weights> = {
  auto: { time: 1 },
  latency: { time: 1 },
  throughput: { time: 1 },
  energy: { energy: 1, time: TIE_BREAK },
  memory: { memory: 1, time: TIE_BREAK },
  balanced: { time: 0.5, energy: 0.3, memory: 0.2 },
};

/** With this many reads in flight, waiting is hidden and a device's capacity is what counts. */
export const DEEP_QUEUE = 4;
const HIGH_MEMORY_PRESSURE = 0.9;

export function checkStrategy(op: string, strategy: Strategy): void {
  if (typeof strategy === 'string' ? STRATEGIES.includes(strategy) : areWeights(strategy)) return;
  throw new ArgumentError(
    `${op}: strategy must be one of ${STRATEGIES.join(', ')}, or weights { time, energy, memory } from 0, not ${JSON.stringify(strategy)}`,
  );
}

function areWeights(weights: Weights): boolean {
  const entries = Object.entries(weights ?? {});
  const isValid = ([name, weight]: [string, number]): boolean =>
    ['time', 'energy', 'memory'].includes(name) && Number.isFinite(weight) && weight >= 0;
  return entries.every(isValid) && entries.some(([, weight]) => weight > 0);
}

export function objectiveOf(strategy: Strategy, conditions: Conditions, isQueueDeep: boolean): Objective {
  let { time = 0, energy = 0, memory = 0 } = typeof strategy === 'string' ? NAMED[strategy] : strategy;
  const causes: string[] = [];
  if (strategy === 'auto') {
    const isHot = Object.values(conditions.chips).some(
      ({ thermal }) => thermal === 'elevated' || thermal === 'critical',
    );
    const savings = { 'on battery': conditions.onBattery, 'short of power': conditions.powerConstrained, hot: isHot };
    causes.push(...Object.keys(savings).filter((cause) => savings[cause as keyof typeof savings]));
    energy = 0.6 * causes.length;
    memory = conditions.memoryPressure > HIGH_MEMORY_PRESSURE ? 1.5 : 0;
    if (memory > 0) causes.push('short of memory');
    if (isQueueDeep) causes.push('many reads queued');
  }
  const total = time + energy + memory;
  const name = typeof strategy === 'string' ? strategy : 'custom weights';
  return {
    time: time / total,
    energy: energy / total,
    memory: memory / total,
    forThroughput: strategy === 'throughput' || (strategy === 'auto' && isQueueDeep),
    description: causes.length > 0 ? `${name} (${causes.join(', ')})` : name,
  };
}
