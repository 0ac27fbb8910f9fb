/** Moving data between lanes. Shuffles are worked out on 32-bit words, of which an `f64` is two. */
import { X86 } from '../encodings.ts';
import type { Address, Virtual } from '../machine.ts';
import { type Lowering, sequence, vectorSize } from './context.ts';

/** Most shuffles work within blocks of this many words. */
const BLOCK_WORDS = 4;

export function broadcast(code: Lowering, scalar: Virtual | Address, width: number, size: number): Virtual {
  return code.unary(width === 4 ? X86.vbroadcastss : size === 16 ? X86.vmovddup : X86.vbroadcastsd, size, scalar);
}

/** The upper word of each 64-bit lane. */
export function highWords(code: Lowering, vector: Virtual, lanes: number): Virtual {
  const words = vectorSize(lanes, 8) / 4;
  return permute(
    code,
    vector,
    sequence(words, (word) => (2 * word + 1) % words),
  );
}

export function pack(code: Lowering, scalars: readonly Virtual[], width: number): Virtual {
  const size = scalars.length * width;
  if (scalars.every(({ words }) => words)) {
    return code.vector(
      Math.max(size, 16),
      scalars.flatMap(({ words = [] }) => words.slice(0, width / 4)),
    );
  }
  if (size > 16) {
    const [low, high] = [scalars.slice(0, scalars.length / 2), scalars.slice(scalars.length / 2)];
    const insert = size === 32 ? X86.vinsertf128 : X86.vinsertf32x8;
    return code.binary(insert, size, pack(code, low, width), pack(code, high, width), 1);
  }
  if (width === 8) return code.binary(X86.vshufps, 16, scalars[0], scalars[1], packFields([0, 1, 0, 1]));
  return scalars.reduce((vector, scalar, lane) => code.binary(X86.vinsertps, 16, vector, scalar, lane << 4));
}

export function extract(code: Lowering, vector: Virtual, lane: number, width: number): Virtual {
  const word = (lane * width) / 4;
  const block = Math.floor(word / BLOCK_WORDS);
  const part =
    block === 0 ? vector : code.compute(X86.vextractf128, block > 1 ? 64 : 32, { reg: vector, immediate: block });
  return permute(
    code,
    part,
    sequence(BLOCK_WORDS, (position) => (word + position) % BLOCK_WORDS),
  );
}

export function shuffle(code: Lowering, a: Virtual, b: Virtual, positions: readonly number[], width: number): Virtual {
  const lanes = positions.length;
  const words = vectorSize(lanes, width) / 4;
  const wordsPerLane = width / 4;
  const pattern = sequence(words, (word) => {
    const position = positions[Math.floor(word / wordsPerLane) % lanes];
    const source = position < lanes || a === b ? 0 : words;
    return source + (position % lanes) * wordsPerLane + (word % wordsPerLane);
  });
  const swapped = pattern.map((word) => word ^ words);
  if (pattern.every((word) => word < words)) return permute(code, a, pattern);
  if (swapped.every((word) => word < words)) return permute(code, b, swapped);
  const single = shuffleOnce(code, a, b, pattern) ?? shuffleOnce(code, b, a, swapped);
  if (single) return single;
  const size = words * 4;
  if (code.avx512) return code.compute(X86.vpermt2ps, size, { reg: a, vvvv: code.vector(size, pattern), rm: b });
  const ownWords = (picks: readonly number[]): number[] =>
    picks.map((word, position) => (word < words ? word : position));
  const bitsOf = (place: (word: number, position: number) => number): number =>
    pattern.reduce((bits, word, position) => (word < words ? bits : bits | (1 << place(word, position))), 0);
  // Words that do not collide can be blended where they lie, and then moved together.
  const places = pattern.map((word) => word % words);
  if (new Set(places).size === words) {
    const blended = code.binary(
      X86.vblendps,
      size,
      a,
      b,
      bitsOf((word) => word % words),
    );
    return permute(code, blended, places);
  }
  const fromB = bitsOf((_, position) => position);
  return code.binary(
    X86.vblendps,
    size,
    permute(code, a, ownWords(pattern)),
    permute(code, b, ownWords(swapped)),
    fromB,
  );
}

export function permute(code: Lowering, vector: Virtual, pattern: readonly number[]): Virtual {
  const size = pattern.length * 4;
  if (pattern.every((word, position) => word === position)) return code.snapshot(vector);
  const inBlock = withinBlocks(pattern);
  if (inBlock) return code.unary(X86.vpshufd, size, vector, packFields(inBlock));
  const moved = moveBlocks(code, vector, vector, pattern);
  if (moved) return moved;
  const pairs = pattern.filter((_, position) => position % 2 === 0).map((word) => word >> 1);
  if (size === 32 && pattern.every((word, position) => word === 2 * pairs[position >> 1] + (position % 2)))
    return code.unary(X86.vpermq, size, vector, packFields(pairs));
  return code.binary(X86.vpermps, size, code.vector(size, pattern), vector);
}

/** A shuffle of two vectors that one instruction can do without a table of positions. */
function shuffleOnce(code: Lowering, a: Virtual, b: Virtual, pattern: readonly number[]): Virtual | undefined {
  const size = pattern.length * 4;
  const inBlock = withinBlocks(pattern);
  if (!inBlock) return moveBlocks(code, a, b, pattern);
  if (inBlock.join() === '0,4,1,5') return code.binary(X86.vunpcklps, size, a, b);
  if (inBlock.join() === '2,6,3,7') return code.binary(X86.vunpckhps, size, a, b);
  const halves = inBlock.every((word, position) => word < BLOCK_WORDS === position < 2);
  return halves ? code.binary(X86.vshufps, size, a, b, packFields(inBlock)) : undefined;
}

/** The pattern that every block follows, if they all stay in place. Words 4 to 7 are those of the second source. */
function withinBlocks(pattern: readonly number[]): number[] | undefined {
  const first = pattern.slice(0, BLOCK_WORDS);
  const repeats = pattern.every((word, position) => {
    const model = first[position % BLOCK_WORDS];
    return model % pattern.length < BLOCK_WORDS && word === model + position - (position % BLOCK_WORDS);
  });
  return repeats
    ? first.map((word) => (word < pattern.length ? word : word - pattern.length + BLOCK_WORDS))
    : undefined;
}

function moveBlocks(code: Lowering, a: Virtual, b: Virtual, pattern: readonly number[]): Virtual | undefined {
  const count = pattern.length / BLOCK_WORDS;
  const blocks = sequence(count, (block) => Math.floor(pattern[block * BLOCK_WORDS] / BLOCK_WORDS));
  const whole = (word: number, position: number): boolean =>
    word === blocks[Math.floor(position / BLOCK_WORDS)] * BLOCK_WORDS + (position % BLOCK_WORDS);
  if (!pattern.every(whole)) return undefined;
  if (!code.avx512) return code.binary(X86.vperm2f128, 32, a, b, blocks[0] | (blocks[1] << 4));
  // The lower half of the result comes from the first source, and the upper half from the second.
  if (a !== b && !blocks.every((block, position) => block < count === position < count / 2)) return undefined;
  return code.binary(X86.vshuff32x4, pattern.length * 4, a, b, packFields(blocks, count / 2));
}

/** The immediate that holds the low `bits` bits of each choice. */
function packFields(choices: readonly number[], bits = 2): number {
  return choices.reduce((immediate, choice, position) => immediate | ((choice % 2 ** bits) << (bits * position)), 0);
}
