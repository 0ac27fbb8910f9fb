/** The WebAssembly binary format, as far as a module of one function over an imported memory needs it. */

export const VALUE_TYPES = { i32: 0x7f, f32: 0x7d, f64: 0x7c, v128: 0x7b } as const;
export type ValueType = keyof typeof VALUE_TYPES;

/** The type of a block that leaves nothing on the stack. */
export const EMPTY_BLOCK = 0x40;
export const MAX_PAGES = 65_536;
export const PARAMETER_COUNT = 3;

const HEADER = [0x00, 0x61, 0x73, 0x6d, 0x01, 0x00, 0x00, 0x00];
const SECTIONS = { type: 1, import: 2, function: 3, export: 7, code: 10 } as const;
const EXTERNAL = { function: 0, memory: 2 } as const;
const LIMITS = { bounded: 1, shared: 3 } as const;
const FUNCTION_TYPE = 0x60;

/** LEB128. */
export function unsigned(value: number): number[] {
  return value < 0x80 ? [value] : [(value & 0x7f) | 0x80, ...unsigned(value >>> 7)];
}

export function signed(value: number): number[] {
  return value >= -0x40 && value < 0x40 ? [value & 0x7f] : [(value & 0x7f) | 0x80, ...signed(value >> 7)];
}

function sized(bytes: readonly number[]): number[] {
  return unsigned(bytes.length).concat(bytes);
}

function name(text: string): number[] {
  return sized([...text].map((letter) => letter.charCodeAt(0)));
}

function sectionOfOne(section: keyof typeof SECTIONS, entry: readonly number[]): number[] {
  return [SECTIONS[section] as number].concat(sized([1].concat(entry)));
}

/** A module that imports `env.memory` and exports `kernel(i32, i32, i32)`. */
export function encodeModule(
  locals: readonly ValueType[],
  code: readonly number[],
  sharedMemory: boolean,
): Uint8Array<ArrayBuffer> {
  const parameters = new Array<number>(PARAMETER_COUNT).fill(VALUE_TYPES.i32);
  const limits = [sharedMemory ? LIMITS.shared : LIMITS.bounded, 1, ...unsigned(MAX_PAGES)];
  const declarations = unsigned(locals.length).concat(locals.flatMap((type) => [1, VALUE_TYPES[type]]));
  return new Uint8Array(
    HEADER.concat(
      sectionOfOne('type', [FUNCTION_TYPE, ...sized(parameters), 0]),
      sectionOfOne('import', [...name('env'), ...name('memory'), EXTERNAL.memory, ...limits]),
      sectionOfOne('function', [0]),
      sectionOfOne('export', [...name('kernel'), EXTERNAL.function, 0]),
      sectionOfOne('code', sized(declarations.concat(code))),
    ),
  );
}
