/** Each piece of code gets pages of its own, so that none is ever written to again once a thread could be running it. */
import type { KoffiFunc, TypeObject } from 'koffi';
import { DeviceError, OutOfMemoryError } from '../../core/errors.ts';
import { type Convention, SYSTEM_V, WINDOWS } from '../../emit/x86/convention.ts';
import { loadKoffi, type System } from './system.ts';

export const HOST_CONVENTION: Convention = process.platform === 'win32' ? WINDOWS : SYSTEM_V;

export interface NativeCode {
  readonly entry: number;
  readonly byteLength: number;
}

export type NativeFunction = KoffiFunc<(...values: number[]) => number>;

/** By number of arguments. koffi never frees a type. */
const prototypes: TypeObject[] = [];

export function mapPages(system: System, bytes: number): number {
  const address = system.map(bytes);
  if (address <= 0) throw new OutOfMemoryError(`cpu: the system refused ${bytes} bytes for generated code`);
  return address;
}

export function placeCode(system: System, code: Uint8Array): NativeCode {
  const placed = { entry: mapPages(system, code.length), byteLength: code.length };
  system.copy(placed.entry, code);
  if (system.seal(placed.entry, code.length)) return placed;
  freeCode(system, placed);
  throw new DeviceError('cpu: the system does not let this process make memory executable');
}

export function freeCode(system: System, { entry, byteLength }: NativeCode): void {
  system.unmap(entry, byteLength);
}

/** The code as a function of 64-bit integers that returns a 32-bit one. */
export function callable({ entry }: NativeCode, argumentCount: number): NativeFunction {
  const ffi = loadKoffi();
  prototypes[argumentCount] ??= ffi.proto('int', Array(argumentCount).fill('int64_t'));
  return ffi.decode(BigInt(entry), prototypes[argumentCount]);
}
