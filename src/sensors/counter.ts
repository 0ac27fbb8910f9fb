/** Turns running totals into changes. */
import { Absent, clampShare, derive, type Reading } from './reading.ts';

export class Counter {
  #last: number | undefined;

  /** The rise since the last value. A counter with a `range` wraps there; any other that falls has been reset. */
  rise(reading: Reading, range?: number): Reading {
    return derive(reading, (value) => {
      const last = this.#last;
      this.#last = value;
      if (last === undefined) return new Absent('a rate needs two readings');
      if (value >= last) return value - last;
      return range === undefined ? new Absent('the counter was reset') : value + range - last;
    });
  }
}

/** The share of one total's rise that another makes up. */
export class Share {
  readonly #part = new Counter();
  readonly #whole = new Counter();

  of(part: Reading, whole: Reading): Reading {
    const [partRise, wholeRise] = [this.#part.rise(part), this.#whole.rise(whole)];
    return derive(partRise, (rise) =>
      derive(wholeRise, (all) =>
        all > 0 ? clampShare(rise / all) : new Absent('the counters did not advance between readings'),
      ),
    );
  }
}
