/**
 * Allocates registers and emits code in one forward pass.
 *
 * In straight code, a full bank gives up the value that is read farthest ahead. On entering a loop, the outside values
 * that it uses most get the registers that its own values leave over, and the rest go to memory, so that spills fall
 * outside inner loops. Every path to the end of a loop or branch restores the placement that it started from.
 */
import { type Assembler, Label, type Memory, NONE, R8, R9, R10, R11, RAX, RCX, RDX } from './assembler.ts';
import { type Bank, type Encoding, opposite } from './encodings.ts';
import {
  type Address,
  type Branch,
  INSTRUCTIONS_PER_PAUSE,
  isAddress,
  type Loop,
  type Node,
  type Operation,
  Virtual,
} from './machine.ts';
import { BANKS, type Placement, type RegisterFile } from './register-file.ts';

/** Inner loops start on this boundary: wider wastes more padding on short loops, narrower costs fetch cycles. */
const LOOP_ALIGNMENT = 32;
/** Registers that a loop keeps for reloading the outside values that got none. */
const RELOAD_REGISTERS: Readonly<Record<Bank, number>> = { general: 2, vector: 1, mask: 1 };
/** Taken first, since neither convention has the callee save them. */
const SCRATCH_GENERAL = [RAX, RCX, RDX, R8, R9, R10, R11].reduce((bits, register) => bits | (1 << register), 0);
/** Outranks any distance to a next read. */
const EVICT_FIRST = 2 ** 28;

interface OpenLoop {
  readonly loop: Loop;
  readonly header: Placement;
  readonly exit: Label;
  /** The registers of `header`. */
  readonly reserved: Record<Bank, number>;
}

/** An operation's sources, once it is settled which of its forms to use. */
interface Form {
  readonly encoding: Encoding;
  readonly reg: Virtual | undefined;
  readonly vvvv: Virtual | undefined;
  readonly rm: Virtual | Address | undefined;
}

export class Allocator {
  readonly #assembler: Assembler;
  readonly #file: RegisterFile;
  #open: OpenLoop | undefined;
  /** Sources of the operation being emitted, which may not be evicted. */
  #inUse: readonly Virtual[] = [];

  constructor(assembler: Assembler, file: RegisterFile) {
    this.#assembler = assembler;
    this.#file = file;
  }

  /** Returns whether control can reach the end of the block. */
  *emit(nodes: readonly Node[]): Generator<void, boolean> {
    for (let index = 0; index < nodes.length; index++) {
      const node = nodes[index];
      if (++this.#file.position % INSTRUCTIONS_PER_PAUSE === 0) yield;
      if (node.kind === 'loop') yield* this.#loop(node);
      else if (node.kind === 'branch') yield* this.#branch(node);
      else if (node.kind === 'break') this.#break();
      else this.#operation(node);
    }
    return nodes.at(-1)?.kind !== 'break';
  }

  #operation(operation: Operation): void {
    if (operation.discards) for (const variable of operation.discards) this.#file.release(variable);
    this.#inUse = operation.sources;
    if (operation.encoding) this.#instruction(operation, operation.encoding);
    else this.#move(operation);
  }

  *#loop(loop: Loop): Generator<void> {
    const file = this.#file;
    const reserved = { general: 0, vector: 0, mask: 0 };
    for (const bank of BANKS) {
      this.#chooseResidents(loop, bank);
      reserved[bank] = ~file.free[bank];
    }
    const header = this.#expect(loop);
    const [outer, exit] = [this.#open, new Label()];
    this.#open = { loop, header, exit, reserved };
    file.assume(header);
    if (loop.skipIf !== undefined) this.#assembler.jumpIf(loop.skipIf, exit);
    if (!loop.body.some((node) => node.kind === 'loop')) this.#assembler.align(LOOP_ALIGNMENT);
    const top = this.#assembler.bind();
    yield* this.emit(loop.body);
    file.arrange(header, loop.end);
    this.#assembler.jumpIf(loop.repeatIf, top);
    this.#assembler.bind(exit);
    this.#open = outer;
    file.position++;
    file.assume(header);
    for (const [value, { register }] of outer?.header ?? []) value.preferred = register;
  }

  #chooseResidents(loop: Loop, bank: Bank): void {
    const file = this.#file;
    const used = [...loop.weights].filter(([value]) => value.bank === bank).sort((a, b) => b[1] - a[1]);
    const idle = file.held(bank).filter((value) => !loop.weights.has(value));
    let room = bitCount(file.usable[bank]) - loop.pressure[bank];
    if (used.length > room) room -= RELOAD_REGISTERS[bank];
    const residents = new Set([...used.map(([value]) => value), ...idle].slice(0, Math.max(room, 0)));
    for (const value of file.held(bank)) if (!residents.has(value)) file.spill(value);
    for (const value of residents) if (value.register === NONE) file.bring(value, this.#take(value));
  }

  /** The placement that every path through the region has to end in. */
  #expect(region: Loop | Branch): Placement {
    const placement = this.#file.placement(region.end, region.assigned);
    for (const [value, { register }] of placement) value.preferred = register;
    return placement;
  }

  #break(): void {
    if (!this.#open) throw new RangeError('x86: break outside a loop');
    this.#file.arrange(this.#open.header, this.#open.loop.end);
    this.#assembler.jump(this.#open.exit);
  }

  *#branch(branch: Branch): Generator<void> {
    const file = this.#file;
    const [entry, join] = [file.placement(0), this.#expect(branch)];
    const [otherwise, end] = [new Label(), new Label()];
    this.#assembler.jumpIf(opposite(branch.condition), otherwise);
    if (yield* this.emit(branch.taken)) {
      file.arrange(join, branch.end);
      if (branch.otherwise.length > 0) this.#assembler.jump(end);
    }
    this.#assembler.bind(otherwise);
    if (branch.otherwise.length > 0) {
      file.assume(entry);
      if (yield* this.emit(branch.otherwise)) file.arrange(join, branch.end);
    }
    this.#assembler.bind(end);
    file.position++;
    file.assume(join);
  }

  #move(operation: Operation): void {
    const file = this.#file;
    const variable = operation.result as Virtual;
    const value = operation.rm as Virtual;
    file.release(variable);
    let { register } = value;
    if (!this.#vacates(value, operation)) {
      register = this.#take(variable);
      file.copy(value, register);
    }
    this.#retire(operation, register);
  }

  #instruction(operation: Operation, given: Encoding): void {
    const file = this.#file;
    const { result, mask, size } = operation;
    const form = this.#chooseForm(operation, given);
    const { encoding } = form;
    const writes = result ? encoding.writes : undefined;
    let reg = writes === 'reg' ? NONE : this.#inRegister(form.reg);
    let vvvv = this.#inRegister(form.vvvv);
    let rm = writes === 'rm' ? NONE : this.#operand(form.rm, encoding);
    const selector = Math.max(this.#inRegister(mask), 0);
    const overwritten = writes && (form[writes] as Virtual | undefined);
    let register = NONE;
    if (overwritten && this.#vacates(overwritten, operation)) {
      register = overwritten.register;
    } else if (result && overwritten) {
      register = this.#take(result);
      file.copy(overwritten, register);
    } else if (result) {
      this.#releaseSources(operation);
      register = this.#take(result);
    }
    if (writes === 'reg') reg = register;
    else if (writes === 'rm') rm = register;
    else if (writes === 'vvvv') vvvv = register;
    if (encoding.role === 'blend') this.#assembler.emit(encoding, size, reg, vvvv, rm, selector << 4);
    else this.#assembler.emit(encoding, size, reg, vvvv, rm, operation.immediate, selector, operation.zeroing);
    this.#retire(operation, register);
  }

  /** Orders the sources so that a dying one is overwritten, and one that is in memory can stay there. */
  #chooseForm(operation: Operation, encoding: Encoding): Form {
    let { reg, vvvv, rm } = operation;
    if (encoding.commutes && rm instanceof Virtual) {
      if (vvvv?.register === NONE && rm.register !== NONE) [vvvv, rm] = [rm, vvvv];
      else if (!vvvv && reg && !this.#vacates(reg, operation) && this.#vacates(rm, operation)) [reg, rm] = [rm, reg];
    }
    if (!encoding.forms || !reg) return { encoding, reg, vvvv, rm };
    const wanted = operation.result?.hint?.preferred;
    if (reg.register === wanted && this.#vacates(reg, operation)) return { encoding, reg, vvvv, rm };
    const dying = [reg, vvvv, rm].filter((source) => source instanceof Virtual && this.#vacates(source, operation));
    const factor = ((dying as Virtual[]).find((source) => source.register === wanted) ?? dying[0] ?? reg) as Virtual;
    if (factor === reg) return { encoding, reg, vvvv, rm };
    const other = factor === vvvv ? rm : vvvv;
    return other instanceof Virtual && other.register !== NONE
      ? { encoding: encoding.forms.addendLast, reg: factor, vvvv: other, rm: reg }
      : { encoding: encoding.forms.factorLast, reg: factor, vvvv: reg, rm: other };
  }

  #operand(operand: Virtual | Address | undefined, encoding: Encoding): number | Memory {
    if (isAddress(operand)) {
      const { scale, displacement, broadcast } = operand;
      return {
        base: this.#inRegister(operand.base),
        index: this.#inRegister(operand.index),
        scale,
        displacement,
        broadcast,
      };
    }
    return operand?.register === NONE && !encoding.registerOnly ? this.#file.home(operand) : this.#inRegister(operand);
  }

  #inRegister(value: Virtual | undefined): number {
    if (!value) return NONE;
    if (value.register === NONE) this.#file.bring(value, this.#take(value));
    return value.register;
  }

  #dies(value: Virtual, operation: Operation): boolean {
    return value.end === this.#file.position || operation.releases?.includes(value) === true;
  }

  #vacates(value: Virtual, operation: Operation): boolean {
    return value.register !== NONE && this.#dies(value, operation);
  }

  #releaseSources(operation: Operation): void {
    for (const source of this.#inUse) if (this.#dies(source, operation)) this.#file.release(source);
  }

  #retire(operation: Operation, register: number): void {
    this.#releaseSources(operation);
    const { result } = operation;
    if (!result) return;
    this.#file.occupy(result, register, true);
    if (result.end === this.#file.position) this.#file.release(result);
  }

  /** A free register for this value, made by eviction if need be. */
  #take(value: Virtual): number {
    const { bank } = value;
    const file = this.#file;
    if (file.free[bank] === 0) file.spill(this.#victim(bank));
    const free = file.free[bank];
    const preferred = value.preferred === NONE ? (value.hint?.preferred ?? NONE) : value.preferred;
    if (preferred !== NONE && free & (1 << preferred)) return preferred;
    const unreserved = free & ~(this.#open?.reserved[bank] ?? 0) || free;
    const choices = (bank === 'general' && unreserved & SCRATCH_GENERAL) || unreserved;
    return 31 - Math.clz32(choices & -choices);
  }

  #victim(bank: Bank): Virtual {
    const { position, holders } = this.#file;
    const open = this.#open;
    let victim: Virtual | undefined;
    let best = -1;
    for (const value of holders[bank]) {
      if (!value || this.#inUse.includes(value)) continue;
      while (value.reads[value.readsPassed] <= position) value.readsPassed++;
      let score = value.reads[value.readsPassed] ?? value.end;
      if (open?.header.has(value)) {
        if (open.loop.weights.has(value)) score = Math.min(score, open.loop.end);
      } else if (value.words || (open && value.start < open.loop.start)) {
        score += EVICT_FIRST;
      }
      if (score > best) [victim, best] = [value, score];
    }
    return victim as Virtual;
  }
}

function bitCount(bits: number): number {
  let count = 0;
  for (let rest = bits; rest !== 0; rest &= rest - 1) count++;
  return count;
}
