import type { Step } from '../../graph/step.ts';
import type { Launch, Program, Recipe } from '../program.ts';
import type { CpuTarget } from '../target.ts';
import type { Sharing } from './tasks.ts';

/** Collects the launches and scratch buffers of a program that has no forms. */
export class ProgramWriter {
  readonly target: CpuTarget;
  readonly launches: Launch[] = [];
  readonly scratch: number[] = [];
  readonly #firstScratch: number;

  constructor(step: Step, target: CpuTarget) {
    this.target = target;
    this.#firstScratch = 1 + step.inputs.length;
  }

  /** Returns the new buffer's position in the program. */
  allocate(bytes: number): number {
    return this.#firstScratch + this.scratch.push(bytes) - 1;
  }
}

/** For each choice in a schedule, the values to try, the most promising first. */
export type Choices<Schedule> = { readonly [Name in keyof Schedule]?: readonly Schedule[Name][] };

export interface Family<Schedule> {
  readonly name: string;
  readonly initial: Schedule;
  readonly choices: Choices<Schedule>;
  write(writer: ProgramWriter, schedule: Schedule): void;
}

/** Under this many points, a step is one short task however it is shared. */
const MIN_SHARED_POINTS = 4096;

export function sharingChoices(points: number, { threads }: CpuTarget): Choices<Sharing> {
  if (points < MIN_SHARED_POINTS) return {};
  return { threads: threads > 3 ? [0, 0.5] : threads > 1 ? [0] : [], task: [4, 0.25] };
}

/** The schedules that differ from `base` in exactly `changes` of the choices. */
function* variations<Schedule>(base: Schedule, choices: [string, unknown[]][], changes: number): Iterable<Schedule> {
  if (changes === 0) yield base;
  else if (choices.length >= changes) {
    const [[name, values], ...rest] = choices;
    for (const value of values) {
      if (value !== base[name as keyof Schedule]) yield* variations({ ...base, [name]: value }, rest, changes - 1);
    }
    yield* variations(base, rest, changes);
  }
}

/** Choices interact little, so schedules further than this from the initial one are not worth timing. */
const MAX_CHANGES = 2;

/** Each family's initial schedule, then those one choice away, and so on. */
export function* recipesOf<Schedule extends Recipe['schedule']>(
  step: Step,
  target: CpuTarget,
  families: readonly Family<Schedule>[],
): Iterable<Recipe> {
  for (let changes = 0; changes <= MAX_CHANGES; changes++) {
    for (const { name, initial, choices, write } of families) {
      for (const schedule of variations(initial, Object.entries(choices), changes)) {
        const program = (): Program => {
          const writer = new ProgramWriter(step, target);
          write(writer, schedule);
          return { launches: writer.launches, forms: [], scratch: writer.scratch };
        };
        yield { family: name, schedule, program };
      }
    }
  }
}
