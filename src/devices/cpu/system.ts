/** What the cpu device needs of the operating system: pages, threads and semaphores. Addresses are plain numbers. */
import { createRequire } from 'node:module';
import type { Koffi } from '../library.ts';

export interface System {
  /** Zeroed, writable pages; not above 0 if there are none. */
  map(bytes: number): number;
  /** Makes mapped pages executable, and no longer writable. */
  seal(address: number, bytes: number): boolean;
  unmap(address: number, bytes: number): void;
  copy(address: number, source: ArrayBufferView): void;
  /** Runs the function at `entry` on a new thread, if there is one to be had. */
  startThread(entry: number, argument: number): Thread | undefined;
  /** `storage` is 64 bytes that the semaphore may live in. */
  createSemaphore(storage: number): Semaphore;
  /** Addresses of functions for generated code to call: `wait(semaphore, -1)`, `post(semaphore, 1, 0)` and `yield()`. */
  readonly entries: readonly [wait: number, post: number, pause: number];
  /** POSIX only. */
  readonly threadExit?: ThreadExit;
}

export interface Thread {
  readonly handle: number;
  join(): void;
}

export interface ThreadExit {
  /** Has the function at `entry` called when the calling thread ends, unless the key returned is deleted first. */
  register(entry: number, argument: number): number | undefined;
  deleteKey(key: number): void;
  /** For generated code: `join(thread, 0)` and `deleteKey(key)`. */
  readonly entries: { readonly join: number; readonly deleteKey: number };
}

export interface Semaphore {
  readonly handle: number;
  post(): void;
  destroy(): void;
}

/** A function whose arguments and result are all pointer-sized integers or typed arrays. */
type Call = (...values: (number | ArrayBufferView)[]) => number;

let koffi: Koffi | undefined;

/** Throws where koffi is not installed, or has no build for this platform. */
export function loadKoffi(): Koffi {
  koffi ??= createRequire(import.meta.url)('koffi') as Koffi;
  return koffi;
}

/** The self-test runs this function's text in another process, so it may refer to nothing outside itself. */
export function bindSystem(ffi: Koffi): System {
  const library = ffi.load(process.platform === 'win32' ? 'kernel32.dll' : null);
  /** `signature` has a letter for each argument: `n` for a number and `p` for a typed array. */
  const bind = (name: string, signature: string, result = 'int'): Call =>
    library.func(
      name,
      result,
      Array.from(signature, (letter) => (letter === 'p' ? 'void *' : 'intptr_t')),
    );
  const find = (name: string): number => Number(ffi.address(library.symbol(name)));
  const memcpy = bind(process.platform === 'win32' ? 'RtlMoveMemory' : 'memcpy', 'npn', 'void');
  const copy: System['copy'] = (address, source) => memcpy(address, source, source.byteLength);

  function posix(): System {
    const [readWrite, readExecute, privateAnonymous] = [3, 5, process.platform === 'linux' ? 0x22 : 0x1002];
    const [mmap, mprotect] = [bind('mmap', 'nnnnnn', 'intptr_t'), bind('mprotect', 'nnn')];
    const [createThread, joinThread] = [bind('pthread_create', 'pnnn'), bind('pthread_join', 'nn')];
    // macOS has no unnamed POSIX semaphores.
    const darwin = process.platform === 'darwin';
    const [wait, post] = darwin ? ['dispatch_semaphore_wait', 'dispatch_semaphore_signal'] : ['sem_wait', 'sem_post'];
    const create = darwin ? bind('dispatch_semaphore_create', 'n', 'intptr_t') : bind('sem_init', 'nnn');
    const [signal, destroy] = [bind(post, 'n'), bind(darwin ? 'dispatch_release' : 'sem_destroy', 'n')];
    return {
      map: (bytes) => mmap(0, bytes, readWrite, privateAnonymous, -1, 0),
      seal: (address, bytes) => mprotect(address, bytes, readExecute) === 0,
      unmap: bind('munmap', 'nn'),
      copy,
      startThread(entry, argument) {
        const thread = new BigUint64Array(1);
        if (createThread(thread, 0, entry, argument) !== 0) return undefined;
        return { handle: Number(thread[0]), join: () => joinThread(Number(thread[0]), 0) };
      },
      createSemaphore(storage) {
        const handle = darwin ? create(0) : storage;
        if (!darwin) create(storage, 0, 0);
        return { handle, post: () => signal(handle), destroy: () => destroy(handle) };
      },
      entries: [find(wait), find(post), find('sched_yield')],
      threadExit: {
        register(entry, argument) {
          const key = new BigUint64Array(1);
          if (bind('pthread_key_create', 'pn')(key, entry) !== 0) return undefined;
          bind('pthread_setspecific', 'nn')(Number(key[0]), argument);
          return Number(key[0]);
        },
        deleteKey: (key) => bind('pthread_key_delete', 'n')(key),
        entries: { join: find('pthread_join'), deleteKey: find('pthread_key_delete') },
      },
    };
  }

  function windows(): System {
    const [commitAndReserve, releaseAll, readWrite, readExecute, forever] = [0x3000, 0x8000, 0x04, 0x20, -1];
    const [allocate, free] = [bind('VirtualAlloc', 'nnnn', 'intptr_t'), bind('VirtualFree', 'nnn')];
    const [protect, close] = [bind('VirtualProtect', 'nnnp'), bind('CloseHandle', 'n')];
    const createThread = bind('CreateThread', 'nnnnnn', 'intptr_t');
    const createSemaphore = bind('CreateSemaphoreW', 'nnnn', 'intptr_t');
    const [wait, release] = [bind('WaitForSingleObject', 'nn'), bind('ReleaseSemaphore', 'nnn')];
    return {
      map: (bytes) => allocate(0, bytes, commitAndReserve, readWrite),
      seal: (address, bytes) => protect(address, bytes, readExecute, new Uint32Array(1)) !== 0,
      unmap: (address) => free(address, 0, releaseAll),
      copy,
      startThread(entry, argument) {
        const thread = createThread(0, 0, entry, argument, 0, 0);
        if (thread === 0) return undefined;
        const join = (): void => {
          wait(thread, forever);
          close(thread);
        };
        return { handle: thread, join };
      },
      createSemaphore() {
        const handle = createSemaphore(0, 0, 2 ** 31 - 1, 0);
        return { handle, post: () => release(handle, 1, 0), destroy: () => close(handle) };
      },
      entries: [find('WaitForSingleObject'), find('ReleaseSemaphore'), find('SwitchToThread')],
    };
  }

  return process.platform === 'win32' ? windows() : posix();
}
