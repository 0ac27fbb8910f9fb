import { type Awaitable, andThen } from '../core/pacing.ts';
import type { Device, Routine } from '../devices/device.ts';
import type { Step } from '../graph/step.ts';
import type { Candidate } from '../kernels/program.ts';
import type { Space } from '../memory/space.ts';
import type { DeviceKnowledge } from './knowledge.ts';
import { estimatedProfile, type Profile } from './profile.ts';
import { Samples } from './samples.ts';

/** An open device, with its memory and what is known of it. */
export class Station {
  readonly device: Device;
  readonly id: string;
  readonly space: Space;
  knowledge: DeviceKnowledge;
  /** The user's figures, which replace measured ones. */
  override: Partial<Profile> | undefined = undefined;
  openMs = 0;
  readonly compileTimes = new Samples(9);
  /** Steps run for users, and the time that they took, measured or else predicted. */
  launches = 0;
  busyMs = 0;
  /** The same time, weighted by each step's effort. */
  effortMs = 0;
  readonly #estimate: Profile;

  constructor(device: Device, space: Space, knowledge: DeviceKnowledge) {
    this.device = device;
    this.id = device.info.id;
    this.space = space;
    this.knowledge = knowledge;
    this.#estimate = estimatedProfile(device.info.kind, device.info);
  }

  compile(step: Step, candidate: Candidate): Awaitable<Routine> {
    const start = performance.now();
    return andThen(this.device.compile(step, candidate), (routine) => {
      this.compileTimes.add(performance.now() - start);
      return routine;
    });
  }

  get profile(): Profile {
    const known = this.knowledge.profile ?? this.#estimate;
    const profile: Profile = this.device.figures ? { ...known, ...this.device.figures(), source: 'quick' } : known;
    return this.override
      ? { ...profile, ...this.override, source: 'override', basis: 'set by the profiles option' }
      : profile;
  }
}
