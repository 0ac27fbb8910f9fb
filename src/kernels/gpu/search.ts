/** Search spaces: a good guess first, then the schedules that differ from it least. */
import type { Candidate } from '../program.ts';

type Schedule = Candidate['schedule'];

/** Changing more choices at once than this rarely wins, and multiplies what there is to compile. */
const MAX_CHANGES = 2;

/** `guess`, then each schedule with one choice changed, then with two. */
export function* around<Choices extends Schedule>(
  guess: Choices,
  options: { readonly [Name in keyof Choices]?: readonly Choices[Name][] },
): Generator<Choices> {
  const names = Object.keys(options);
  function* changed(schedule: Choices, from: number, changes: number): Generator<Choices> {
    if (changes === 0) {
      yield schedule;
      return;
    }
    for (let at = from; at < names.length; at++) {
      for (const value of new Set(options[names[at]])) {
        if (value !== guess[names[at]]) yield* changed({ ...schedule, [names[at]]: value }, at + 1, changes - 1);
      }
    }
  }
  for (let changes = 0; changes <= MAX_CHANGES; changes++) yield* changed(guess, 0, changes);
}

/** Takes from each list in turn, so that no family waits for another's least promising schedules. */
export function* alternate<Item>(...lists: Iterable<Item>[]): Generator<Item> {
  const waiting = lists.map((list) => list[Symbol.iterator]());
  for (let list = waiting.shift(); list; list = waiting.shift()) {
    const next = list.next();
    if (next.done) continue;
    yield next.value;
    waiting.push(list);
  }
}
