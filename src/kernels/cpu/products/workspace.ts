/** Collects a program's forms and scratch while its launches are being written. */
import { ELEMENT_BYTES, type ElementType } from '../../../ir/kernel.ts';
import { type BufferSlot, buffer } from '../../launch.ts';
import type { Candidate, Form, Launch, Program } from '../../program.ts';

/** A candidate that may be one part of a larger program. */
export interface Method extends Candidate {
  /** Of the whole step on one thread. Only its order among others means much. */
  readonly cycles: number;
  launches(workspace: Workspace): Launch[];
}

export function ranked<Item extends { readonly cycles: number }>(items: Item[]): Item[] {
  return items.sort((first, second) => first.cycles - second.cycles);
}

export class Workspace {
  readonly #firstPosition: number;
  /** Forms, and the bytes of scratch buffers, in the order first asked for. */
  readonly #claims: (Form<Program> | number)[] = [];
  /** The claims that launches still being written may use. */
  readonly #busy: number[] = [];

  constructor(inputs: number) {
    this.#firstPosition = 1 + inputs;
  }

  scratch(element: ElementType, length: number): BufferSlot {
    let index = this.#claims.findIndex((claim, at) => typeof claim === 'number' && !this.#busy.includes(at));
    if (index < 0) index = this.#claims.push(0) - 1;
    this.#claims[index] = Math.max(this.#claims[index] as number, length * ELEMENT_BYTES[element]);
    this.#busy.push(index);
    return buffer(this.#firstPosition + index, element, true);
  }

  form(element: ElementType, form: Form<Program>): BufferSlot {
    const isSame = (claim: Form<Program> | number): boolean =>
      typeof claim !== 'number' && claim.input === form.input && claim.key === form.key;
    const known = this.#claims.findIndex(isSame);
    return buffer(this.#firstPosition + (known < 0 ? this.#claims.push(form) - 1 : known), element);
  }

  /** The scratch that `write` asks for is free again for the launches that come after its own. */
  borrowing(write: () => Launch[]): Launch[] {
    const held = this.#busy.length;
    const launches = write();
    this.#busy.length = held;
    return launches;
  }

  /** Renumbers the buffers, since a program lists its forms before its scratch. */
  program(launches: readonly Launch[]): Program {
    const forms = this.#claims.filter((claim) => typeof claim !== 'number');
    const scratch = this.#claims.filter((claim) => typeof claim === 'number');
    if (forms.length === 0 || scratch.length === 0) return { launches, forms, scratch };
    const first = this.#firstPosition;
    let [nextForm, nextScratch] = [first, first + forms.length];
    const positions = this.#claims.map((claim) => (typeof claim === 'number' ? nextScratch++ : nextForm++));
    const renumber = (position: number): number => (position < first ? position : positions[position - first]);
    const renumbered = launches.map((launch) => ({ ...launch, buffers: launch.buffers.map(renumber) }));
    return { launches: renumbered, forms, scratch };
  }
}
