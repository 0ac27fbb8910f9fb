/** The one store of measurements: everything learned about each device, in this process or an earlier one. */
import { RecentMap } from '../core/recent-map.ts';
import type { DeviceInfo, DeviceKind } from '../devices/device.ts';
import { CostModel } from './model.ts';
import type { Profile } from './profile.ts';

/** A hash of the kernel generators, which the build defines. Timings of other generators' kernels mean nothing. */
declare const GENERATOR_HASH: string | undefined;
export const GENERATOR: string = typeof GENERATOR_HASH === 'string' ? GENERATOR_HASH : 'source';

export const MAX_BUCKETS = 1000;

/** The race for one bucket of shapes. Candidates are only named, so a cache can pick among legal ones and no more. */
export interface Standings {
  /** Verified, and faster than the default. */
  winner: string | undefined;
  /** The winner's speed over the default's. */
  speedUp: number;
  /** How far down the list of candidates the race has got. */
  tried: number;
  /** Gave a wrong answer, failed to compile or faulted. */
  barred: Set<string>;
  isComplete: boolean;
  /** Milliseconds since 1970. */
  updatedAt: number;
}

const unraced = (): Standings => ({
  winner: undefined,
  speedUp: 1,
  tried: 0,
  barred: new Set(),
  isComplete: false,
  updatedAt: 0,
});

interface Identity {
  readonly kind: DeviceKind;
  readonly name: string;
  readonly driver: string;
  readonly generator: string;
}

export class DeviceKnowledge {
  readonly identity: Identity;
  /** When a process last opened it, in milliseconds since 1970. The cache forgets the devices unused longest. */
  usedAt = 0;
  profile: Profile | undefined = undefined;
  model = new CostModel();
  readonly buckets = new RecentMap<string, Standings>(MAX_BUCKETS);

  constructor(identity: Identity) {
    this.identity = identity;
  }

  standings(bucket: string): Standings {
    let standings = this.buckets.get(bucket);
    if (!standings) {
      standings = unraced();
      this.buckets.set(bucket, standings);
    }
    return standings;
  }
}

export class Knowledge {
  readonly #devices = new Map<string, DeviceKnowledge>();

  all(): DeviceKnowledge[] {
    return [...this.#devices.values()];
  }

  /** Bindings and stations keep their objects, so these are emptied in place. */
  forget(): void {
    for (const known of this.#devices.values()) {
      known.profile = undefined;
      known.model = new CostModel();
      for (const [, standings] of known.buckets.entries()) Object.assign(standings, unraced());
    }
  }

  byIdentity(identity: Identity): DeviceKnowledge {
    const key = JSON.stringify([identity.kind, identity.name, identity.driver, identity.generator]);
    const known = this.#devices.get(key) ?? new DeviceKnowledge(identity);
    this.#devices.set(key, known);
    return known;
  }

  of({ kind, name, driver }: DeviceInfo): DeviceKnowledge {
    const known = this.byIdentity({ kind, name, driver, generator: GENERATOR });
    known.usedAt = Date.now();
    return known;
  }

  /** The device of this kind that was measured last: the best guess at what opening the kind would find. */
  latest(kind: DeviceKind): DeviceKnowledge | undefined {
    const measured = this.all().filter(
      ({ identity, profile }) => identity.kind === kind && identity.generator === GENERATOR && profile,
    );
    return measured.sort((a, b) => (b.profile?.measuredAt ?? 0) - (a.profile?.measuredAt ?? 0))[0];
  }
}
