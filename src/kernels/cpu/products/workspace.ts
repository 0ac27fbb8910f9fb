/** Collects a program's forms and scratch while its launches are being written. */
import { ELEMENT_BYTES, type ElementType } from '../../../ir/kernel.ts';
import { type BufferSlot, buffer } from '../../launch.ts';
import type { Candidate, Form, Launch, Program } from '../../program.ts';

/** A candidate that may be one part of a larger program. */
export interface Method extends Candidate {
  launches(workspace: Workspace): Launch[];
}

export class Workspace {
  readonly #firstPosition: number;
  /** Forms, and the bytes of scratch buffers, in the order asked for. */
  readonly #claims: (Form<Program> | number)[] = [];

  constructor(inputs: number) {
    this.#firstPosition = 1 + inputs;
  }

  scratch(element: ElementType, length: number): BufferSlot {
    return buffer(this.#claim(length * ELEMENT_BYTES[element]), element, true);
  }

  form(element: ElementType, form: Form<Program>): BufferSlot {
    return buffer(this.#claim(form), element);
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

  #claim(claim: Form<Program> | number): number {
    return this.#firstPosition + this.#claims.push(claim) - 1;
  }
}
