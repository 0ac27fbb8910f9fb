/** What the cpu device needs of the operating system: pages, threads and semaphores. Addresses are plain numbers. */
import { createRequire } from 'node:module';
import type * as Koffi from 'koffi';
import { DeviceError, OutOfMemoryError } from '../../core/errors.ts';

export type Ffi = typeof Koffi;

export interface System {
  /** Zeroed, writable pages. */
  map(bytes: number): number;
  /** Makes mapped pages executable, and no longer writable. */
  seal(address: number, bytes: number): void;
  unmap(address: number, bytes: number): void;
  copy(address: number, source: ArrayBufferView): void;
  /** Runs the function at `entry` on a new thread, and returns what joins it, or `undefined` if there is none to be had. */
  startThread(entry: number, argument: number): (() => void) | undefined;
  /** `storage` is 64 bytes that the semaphore may live in. */
  createSemaphore(storage: number): Semaphore;
  /** Addresses of functions for generated code to call: `wait(semaphore, -1)`, `post(semaphore, 1, 0)` and `yield()`. */
  readonly entries: Readonly<Record<'wait' | 'post' | 'yield', number>>;
}

export interface Semaphore {
  readonly handle: number;
  post(): void;
  destroy(): void;
}

/** Calls a function whose arguments and result are all pointer-sized integers or typed arrays. */
type Call = (...values: (number | ArrayBufferView)[]) => number;

const PROTECTION = { readWrite: 3, readExecute: 5 };
const WINDOWS = { commitAndReserve: 0x3000, release: 0x8000, readWrite: 0x04, readExecute: 0x20, forever: -1 };

let ffi: Ffi | undefined;

/** Throws where koffi is not installed, or has no build for this platform. */
export function loadFfi(): Ffi {
  ffi ??= createRequire(import.meta.url)('koffi') as Ffi;
  return ffi;
}

export function openSystem(): System {
  return process.platform === 'win32' ? windows(loadFfi().load('kernel32.dll')) : posix(loadFfi().load(null));
}

/** `signature` has a letter for each argument: `n` for a number and `p` for a typed array. */
function bind(library: Koffi.LibraryHandle, name: string, signature: string, result = 'int'): Call {
  return library.func(
    name,
    result,
    [...signature].map((letter) => (letter === 'p' ? 'void *' : 'intptr_t')),
  );
}

function entriesOf(library: Koffi.LibraryHandle, ...names: [string, string, string]): System['entries'] {
  const [wait, post, pause] = names.map((name) => Number(loadFfi().address(library.symbol(name))));
  return { wait, post, yield: pause };
}

function checkMapped(address: number, bytes: number): number {
  if (address <= 0) throw new OutOfMemoryError(`cpu: the system refused ${bytes} bytes for generated code`);
  return address;
}

function checkSealed(sealed: boolean): void {
  if (!sealed) throw new DeviceError('cpu: the system does not let this process make memory executable');
}

function posix(libc: Koffi.LibraryHandle): System {
  const mmap = bind(libc, 'mmap', 'nnnnnn', 'intptr_t');
  const mprotect = bind(libc, 'mprotect', 'nnn');
  const privateAnonymous = process.platform === 'linux' ? 0x22 : 0x1002;
  // macOS has no unnamed POSIX semaphores.
  const darwin = process.platform === 'darwin';
  const [wait, post] = darwin ? ['dispatch_semaphore_wait', 'dispatch_semaphore_signal'] : ['sem_wait', 'sem_post'];
  const create = darwin ? bind(libc, 'dispatch_semaphore_create', 'n', 'intptr_t') : bind(libc, 'sem_init', 'nnn');
  const [signal, destroy] = [post, darwin ? 'dispatch_release' : 'sem_destroy'].map((name) => bind(libc, name, 'n'));
  const [createThread, joinThread] = [bind(libc, 'pthread_create', 'pnnn'), bind(libc, 'pthread_join', 'nn')];
  return {
    map: (bytes) => checkMapped(mmap(0, bytes, PROTECTION.readWrite, privateAnonymous, -1, 0), bytes),
    seal: (address, bytes) => checkSealed(mprotect(address, bytes, PROTECTION.readExecute) === 0),
    unmap: bind(libc, 'munmap', 'nn'),
    copy: copier(bind(libc, 'memcpy', 'npn', 'void')),
    startThread(entry, argument) {
      const thread = new BigUint64Array(1);
      return createThread(thread, 0, entry, argument) === 0 ? () => joinThread(Number(thread[0]), 0) : undefined;
    },
    createSemaphore(storage) {
      const handle = darwin ? create(0) : storage;
      if (!darwin) create(storage, 0, 0);
      return { handle, post: () => signal(handle), destroy: () => destroy(handle) };
    },
    entries: entriesOf(libc, wait, post, 'sched_yield'),
  };
}

function windows(kernel: Koffi.LibraryHandle): System {
  const allocate = bind(kernel, 'VirtualAlloc', 'nnnn', 'intptr_t');
  const protect = bind(kernel, 'VirtualProtect', 'nnnp');
  const free = bind(kernel, 'VirtualFree', 'nnn');
  const createThread = bind(kernel, 'CreateThread', 'nnnnnn', 'intptr_t');
  const createSemaphore = bind(kernel, 'CreateSemaphoreW', 'nnnn', 'intptr_t');
  const [wait, release] = [bind(kernel, 'WaitForSingleObject', 'nn'), bind(kernel, 'ReleaseSemaphore', 'nnn')];
  const close = bind(kernel, 'CloseHandle', 'n');
  return {
    map: (bytes) => checkMapped(allocate(0, bytes, WINDOWS.commitAndReserve, WINDOWS.readWrite), bytes),
    seal: (address, bytes) => checkSealed(protect(address, bytes, WINDOWS.readExecute, new Uint32Array(1)) !== 0),
    unmap: (address) => free(address, 0, WINDOWS.release),
    copy: copier(bind(kernel, 'RtlMoveMemory', 'npn', 'void')),
    startThread(entry, argument) {
      const thread = createThread(0, 0, entry, argument, 0, 0);
      if (thread === 0) return undefined;
      return () => {
        wait(thread, WINDOWS.forever);
        close(thread);
      };
    },
    createSemaphore() {
      const handle = createSemaphore(0, 0, 2 ** 31 - 1, 0);
      return { handle, post: () => release(handle, 1, 0), destroy: () => close(handle) };
    },
    entries: entriesOf(kernel, 'WaitForSingleObject', 'ReleaseSemaphore', 'SwitchToThread'),
  };
}

function copier(memcpy: Call): System['copy'] {
  return (address, source) => memcpy(address, source, source.byteLength);
}
