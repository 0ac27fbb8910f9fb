/** Each piece of code gets pages of its own, so that none is ever written to again once a thread could be running it. */
import type { KoffiFunc, TypeObject } from 'koffi';
import { type Convention, SYSTEM_V, WINDOWS } from '../../emit/x86/convention.ts';
import { loadFfi, type System } from './system.ts';

export const HOST_CONVENTION: Convention = process.platform === 'win32' ? WINDOWS : SYSTEM_V;

export interface NativeCode {
  readonly entry: number;
  readonly byteLength: number;
}

export type NativeFunction = KoffiFunc<(...values: number[]) => number>;

/** By number of arguments. koffi never frees a type. */
const prototypes: TypeObject[] = [];

export function placeCode(system: System, code: Uint8Array): NativeCode {
  const placed = { entry: system.map(code.length), byteLength: code.length };
  try {
    system.copy(placed.entry, code);
    system.seal(placed.entry, code.length);
  } catch (error) {
    freeCode(system, placed);
    throw error;
  }
  return placed;
}

export function freeCode(system: System, { entry, byteLength }: NativeCode): void {
  system.unmap(entry, byteLength);
}

/** The code as a function of 64-bit integers that returns a 32-bit one. */
export function callable({ entry }: NativeCode, argumentCount: number): NativeFunction {
  const ffi = loadFfi();
  prototypes[argumentCount] ??= ffi.proto('int', Array(argumentCount).fill('int64_t'));
  return ffi.decode(BigInt(entry), prototypes[argumentCount]);
}
