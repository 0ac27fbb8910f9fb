/**
 * A `Link` to Dawn in a child process (see `child.ts`). Calls and small pieces of data travel as messages. Large pieces
 * pass through unlinked temporary files, which stay in memory: both sides then copy on several threads at once, straight
 * between the caller's array and mapped GPU memory.
 */
import { type ChildProcess, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { access, constants, type FileHandle, open, unlink } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Awaitable } from '../../core/pacing.ts';
import { childSource, type Reply, type Request } from './child.ts';
import { type AdapterFacts, type Link, PIECES_IN_FLIGHT, type Run } from './link.ts';

/** Up to this, a copy into a message costs less than the two trips through the thread pool that a file takes. */
const MESSAGE_BYTES = 128 << 10;
/** The child's descriptors 0 to 3 are its standard streams and its message channel. */
const FIRST_FILE = 4;
const MEMORY_FOLDER = '/dev/shm';
const KEPT_STDERR_LENGTH = 500;

async function openUnlinkedFiles(): Promise<FileHandle[]> {
  const folder = await access(MEMORY_FOLDER, constants.W_OK).then(() => MEMORY_FOLDER, tmpdir);
  const openOne = async (): Promise<FileHandle> => {
    const path = join(folder, `ridgepoint-${randomUUID()}`);
    const file = await open(path, 'wx+', 0o600);
    await unlink(path);
    return file;
  };
  return Promise.all(Array.from({ length: PIECES_IN_FLIGHT }, openOne));
}

export async function openChildLink(dawnUrl: string, powerPreference: GPUPowerPreference): Promise<Link> {
  const files = await openUnlinkedFiles();
  const child = spawn(process.execPath, ['-'], {
    stdio: ['pipe', 'ignore', 'pipe', 'ipc', ...files.map(({ fd }) => fd)],
    env: { ...process.env, NODE_OPTIONS: '', ELECTRON_RUN_AS_NODE: '1', UV_THREADPOOL_SIZE: String(PIECES_IN_FLIGHT) },
    serialization: 'advanced',
    windowsHide: true,
  });
  const link = new ChildLink(child, files);
  child.stdin?.on('error', () => {}).end(childSource(dawnUrl, powerPreference));
  return link.opened();
}

class ChildLink implements Link {
  facts!: AdapterFacts;
  readonly lost: Promise<string>;
  readonly #child: ChildProcess;
  readonly #files: readonly FileHandle[];
  readonly #idleFiles: number[];
  readonly #waitingForFile: ((file: number) => void)[] = [];
  readonly #unanswered = new Map<number, { resolve(value: unknown): void; reject(error: Error): void }>();
  #nextTicket = 1;
  #onLost: (reason: string) => void = () => {};
  #ended: string | undefined;
  #stderr = '';

  constructor(child: ChildProcess, files: readonly FileHandle[]) {
    this.#child = child;
    this.#files = files;
    this.#idleFiles = [...files.keys()];
    this.lost = new Promise((resolve) => {
      this.#onLost = resolve;
    });
    child.stderr?.on('data', (text) => {
      this.#stderr = (this.#stderr + text).slice(-KEPT_STDERR_LENGTH);
    });
    (child.stderr as Socket | null)?.unref();
    child.on('message', (reply: Reply) => this.#receive(reply));
    child.on('error', (error) => this.#end(error.message));
    child.on('exit', (code, signal) => this.#end(`Dawn's process ended with ${signal ?? code} ${this.#stderr}`.trim()));
  }

  async opened(): Promise<Link> {
    try {
      this.facts = await this.#expect<AdapterFacts>(0);
      return this;
    } catch (error) {
      this.close();
      throw error;
    }
  }

  createBuffer(id: number, size: number): Promise<void> {
    return this.#ask('createBuffer', id, size);
  }

  createPipeline(id: number, source: string, writable: readonly boolean[]): Promise<void> {
    return this.#ask('createPipeline', id, source, writable);
  }

  release(id: number): void {
    this.#send({ method: 'release', values: [id] });
  }

  submit(runs: readonly Run[]): Promise<number[]> {
    return this.#ask('submit', runs);
  }

  write(id: number, offset: number, bytes: Uint8Array): Awaitable<void> {
    if (bytes.length <= MESSAGE_BYTES) return this.#send({ method: 'write', values: [id, offset, bytes] });
    return this.#withFile(async (file, descriptor) => {
      const { bytesWritten } = await file.write(bytes, 0, bytes.length, 0);
      if (bytesWritten < bytes.length) throw new Error('there is no room for a temporary file');
      await this.#ask('upload', id, offset, bytes.length, descriptor);
    });
  }

  async read(id: number, offset: number, bytes: Uint8Array): Promise<void> {
    if (bytes.length <= MESSAGE_BYTES) return bytes.set(await this.#ask<Uint8Array>('read', id, offset, bytes.length));
    return this.#withFile(async (file, descriptor) => {
      await this.#ask('download', id, offset, bytes.length, descriptor);
      await file.read(bytes, 0, bytes.length, 0);
    });
  }

  finish(): Promise<void> {
    return this.#ask('finish');
  }

  close(): void {
    this.#end('the device is closed');
  }

  async #withFile(use: (file: FileHandle, childDescriptor: number) => Promise<void>): Promise<void> {
    const file = this.#idleFiles.pop() ?? (await new Promise<number>((resolve) => this.#waitingForFile.push(resolve)));
    try {
      await use(this.#files[file], FIRST_FILE + file);
    } finally {
      const next = this.#waitingForFile.shift();
      if (next) next(file);
      else this.#idleFiles.push(file);
    }
  }

  #send(request: Request): void {
    if (this.#ended === undefined) this.#child.send(request);
  }

  #ask<T>(method: Request['method'], ...values: unknown[]): Promise<T> {
    const ticket = this.#nextTicket++;
    this.#send({ ticket, method, values });
    return this.#expect(ticket);
  }

  /** The child keeps this process alive only while it owes a reply. */
  #expect<T>(ticket: number): Promise<T> {
    if (this.#ended !== undefined) return Promise.reject(new Error(this.#ended));
    this.#child.ref();
    return new Promise((resolve, reject) => this.#unanswered.set(ticket, { resolve, reject }));
  }

  #receive(reply: Reply): void {
    if ('lost' in reply) {
      this.#end(reply.lost);
      return;
    }
    const asker = this.#unanswered.get(reply.ticket);
    this.#unanswered.delete(reply.ticket);
    if (this.#unanswered.size === 0) {
      this.#child.unref();
      this.#child.channel?.unref();
    }
    if (reply.error === undefined) asker?.resolve(reply.value);
    else asker?.reject(new Error(reply.error));
  }

  #end(reason: string): void {
    if (this.#ended !== undefined) return;
    this.#ended = reason;
    this.#onLost(reason);
    this.#child.kill('SIGKILL');
    for (const { reject } of this.#unanswered.values()) reject(new Error(reason));
    this.#unanswered.clear();
    for (const file of this.#files) file.close().catch(() => {});
  }
}
