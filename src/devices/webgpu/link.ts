/** What the device needs of one WebGPU adapter, whether that is in this thread or in another process. */
import type { Awaitable } from '../../core/pacing.ts';

export const LIMIT_NAMES = [
  'maxBufferSize',
  'maxStorageBufferBindingSize',
  'maxStorageBuffersPerShaderStage',
  'maxComputeWorkgroupStorageSize',
  'maxComputeInvocationsPerWorkgroup',
  'maxComputeWorkgroupSizeX',
  'maxComputeWorkgroupsPerDimension',
] as const;

const FEATURE_NAMES = ['shader-f16', 'subgroups', 'timestamp-query', 'chromium-experimental-subgroup-matrix'] as const;
export type Feature = (typeof FEATURE_NAMES)[number];

/** What to ask of an adapter. */
export const WISHES = { limits: LIMIT_NAMES, features: FEATURE_NAMES, launchesPerBatch: 64 } as const;

/** The most bytes in one `read` or `write`. Larger pieces cost fewer calls, and smaller ones overlap sooner. */
export const PIECE_BYTES = 2 << 20;
/** Pieces under way at once. */
export const PIECES_IN_FLIGHT = 8;

export interface MatrixShape {
  readonly componentType: string;
  readonly resultComponentType: string;
  readonly M: number;
  readonly N: number;
  readonly K: number;
}

export interface AdapterFacts {
  readonly vendor: string;
  readonly architecture: string;
  readonly device: string;
  readonly description: string;
  readonly software: boolean;
  readonly subgroupSizes: readonly [least: number, most: number];
  readonly matrixShapes: readonly MatrixShape[];
  readonly features: readonly Feature[];
  readonly limits: Readonly<Record<(typeof LIMIT_NAMES)[number], number>>;
  /** Whether asking for low power gives another adapter. */
  readonly hasLowPowerSibling: boolean;
}

export interface Dispatch {
  readonly pipeline: number;
  readonly bindings: readonly (readonly [buffer: number, offset: number, size: number])[];
  /** The arguments, as 32-bit words. */
  readonly words: readonly number[];
  readonly groups: readonly number[];
}

/** One launch of a routine. */
export interface Run {
  readonly dispatches: readonly Dispatch[];
  readonly timed: boolean;
}

/**
 * Buffers and pipelines go by numbers that the caller chooses. Calls reach the queue in the order they are made, but
 * for a `write` that returns a promise, which has reached it once that resolves.
 */
export interface Link {
  readonly facts: AdapterFacts;
  /** Resolves, with the reason, when the device is lost. */
  readonly lost: Promise<string>;
  /** Rejects when there is no memory for it. */
  createBuffer(id: number, size: number): Promise<void>;
  createPipeline(id: number, source: string, writable: readonly boolean[]): Promise<void>;
  release(id: number): void;
  /** One submit. Resolves once it is known to be valid, and its timed runs are done, with their milliseconds. */
  submit(runs: readonly Run[]): Promise<number[]>;
  /** `offset` is a multiple of 4. */
  write(id: number, offset: number, bytes: Uint8Array): Awaitable<void>;
  read(id: number, offset: number, bytes: Uint8Array): Promise<void>;
  finish(): Promise<void>;
  close(): Awaitable<void>;
}

export type OpenLink = (powerPreference: GPUPowerPreference) => Promise<Link>;
