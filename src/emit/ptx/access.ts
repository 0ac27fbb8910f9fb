/** Loads and stores. Lanes move in one instruction, so bytes and halves travel packed in 32-bit words. */
import { type Access, ELEMENT_BYTES, type Instruction } from '../../ir/kernel.ts';
import { vector, type Writer } from './writer.ts';

const WORD_BYTES = 4;

interface Words {
  /** The instruction's vector and type suffixes. */
  readonly suffix: string;
  readonly lanesPerWord: number;
  readonly laneBits: number;
}

function wordsOf({ memory }: Access, lanes: number): Words {
  const bytes = ELEMENT_BYTES[memory.element];
  const lanesPerWord = Math.max(1, Math.min(lanes, WORD_BYTES / bytes));
  const count = lanes / lanesPerWord;
  const type = memory.element.startsWith('f') ? memory.element : `u${8 * bytes * lanesPerWord}`;
  return { suffix: `${count > 1 ? `.v${count}` : ''}.${type}`, lanesPerWord, laneBits: 8 * bytes };
}

function list(names: readonly string[]): string {
  return names.length > 1 ? vector(names) : names[0];
}

export function writeLoad(writer: Writer, load: Extract<Instruction, { kind: 'load' }>): void {
  const { memory, index, offset, result, splat } = load;
  const all = writer.lanes(result);
  const lanes = splat ? all.slice(0, 1) : all;
  const { suffix, lanesPerWord, laneBits } = wordsOf(load, lanes.length);
  const isPacked = lanesPerWord > 1;
  const words = isPacked ? Array.from({ length: lanes.length / lanesPerWord }, () => writer.temporary('b32')) : lanes;
  // Read-only data cannot alias a store, which lets the assembler start its loads early.
  const path = memory.writable ? '' : '.nc';
  writer.line(`ld.${memory.space}${path}${suffix}`, list(words), writer.address(memory, index, offset));
  for (const [lane, name] of all.entries()) {
    const word = words[Math.floor(lane / lanesPerWord)];
    if (isPacked) writer.line('bfe.u32', name, word, (lane % lanesPerWord) * laneBits, laneBits);
    else if (splat && lane > 0) writer.line(`mov.${writer.typeOf(result.type)}`, name, all[0]);
  }
}

/** For each lane width and position in a word: the `prmt` selector that puts the lane there and keeps those below. */
const INSERTIONS: Readonly<Record<number, readonly string[]>> = {
  8: ['', '0x3240', '0x3410', '0x4210'],
  16: ['', '0x5410'],
};

/** Packs lanes of `laneBits` each into one word, lowest first. */
function packWord(writer: Writer, lanes: readonly string[], laneBits: number): string {
  return lanes.reduce((below, lane, at) => writer.derive('b32', 'prmt.b32', below, lane, INSERTIONS[laneBits][at]));
}

export function writeStore(writer: Writer, store: Extract<Instruction, { kind: 'store' }>): void {
  const { memory, index, offset, value, streaming } = store;
  const { suffix, lanesPerWord, laneBits } = wordsOf(store, value.lanes);
  const lanes = writer.registers(value);
  const words = Array.from({ length: lanes.length / lanesPerWord }, (_, word) =>
    packWord(writer, lanes.slice(word * lanesPerWord, (word + 1) * lanesPerWord), laneBits),
  );
  const policy = streaming && memory.space === 'global' ? '.cs' : '';
  writer.line(`st.${memory.space}${policy}${suffix}`, writer.address(memory, index, offset), list(words));
}
