/**
 * The program of the process that holds Dawn. It is sent as source text, under the rules given in `driver.ts`.
 *
 * Dawn has a process to itself because it writes warnings to stderr even when all is well, blocks for up to a second
 * while it opens a driver, and aborts if its thread is stopped during GPU work.
 */
import { type Driver, openDriver } from './driver.ts';
import { WISHES } from './link.ts';

/** A request with no `ticket` gets no reply. `upload` and `download` end with the descriptor of a file for the bytes. */
export interface Request {
  readonly ticket?: number;
  readonly method: Exclude<keyof Driver, 'facts' | 'lost' | 'close'>;
  readonly values: readonly unknown[];
}

/** Ticket 0 is the opening, answered with the adapter's facts. */
export type Reply =
  { readonly ticket: number; readonly value?: unknown; readonly error?: string } | { readonly lost: string };

interface ChildSetup {
  readonly dawnUrl: string;
  readonly powerPreference: GPUPowerPreference;
  readonly wishes: typeof WISHES;
  readonly flags: readonly string[];
  readonly spinMs: number;
}

export const DAWN_FLAGS = [
  // The first two offer halves and subgroup matrices. Kernels stay in bounds, fill shared memory before they read it,
  // and never divide by zero, so they need none of the guards that the rest remove.
  `enable-dawn-features=${[
    'allow_unsafe_apis',
    'vulkan_enable_f16_on_nvidia',
    'disable_robustness',
    'disable_workgroup_init',
    'disable_polyfills_on_integer_div_and_mod',
  ].join()}`,
  'disable-dawn-features=timestamp_quantization',
];

/** Dawn waits by polling. After this long it polls only each millisecond, which is then a small share of the wait. */
const SPIN_MS = 20;

async function serve(
  setup: ChildSetup,
  open: typeof openDriver,
  files: typeof import('node:fs'),
  dawn: Promise<{ create(flags: readonly string[]): GPU }>,
): Promise<void> {
  process.title = 'ridgepoint-webgpu';
  // Dawn's own teardown can crash, and a Ctrl-C is the parent's to handle.
  process.on('disconnect', () => process.kill(process.pid, 'SIGKILL'));
  process.on('SIGINT', () => {});
  let lastRequest = performance.now();
  const immediate = setImmediate;
  const own = {
    poll(next: () => void): unknown {
      return performance.now() - lastRequest < setup.spinMs ? immediate(next) : setTimeout(next, 1);
    },
    reply(reply: Reply): void {
      process.send?.(reply);
    },
    async answer(ticket: number | undefined, work: () => unknown): Promise<void> {
      try {
        const value = await work();
        if (ticket !== undefined) own.reply({ ticket, value });
      } catch (error) {
        const message = String((error as Error)?.message ?? error);
        own.reply(ticket === undefined ? { lost: message } : { ticket, error: message });
      }
    },
    move(call: 'read' | 'write', file: number, bytes: Uint8Array): Promise<void> {
      return new Promise((resolve, reject) => {
        (files[call] as typeof files.read)(file, bytes, 0, bytes.length, 0, (error, moved) => {
          if (moved === bytes.length) resolve();
          else reject(error ?? new Error('a transfer was cut short'));
        });
      });
    },
    async perform(driver: Driver, { method, values }: Request): Promise<unknown> {
      const [id, offset, length, file] = values as number[];
      if (method === 'upload') return driver.upload(id, offset, length, (bytes) => own.move('read', file, bytes));
      if (method === 'download') return driver.download(id, offset, length, (bytes) => own.move('write', file, bytes));
      if (method !== 'read') return Reflect.apply(driver[method], driver, values);
      const bytes = new Uint8Array(length);
      await driver.read(id, offset, bytes);
      return bytes;
    },
  };
  Object.assign(globalThis, { setImmediate: own.poll });
  await own.answer(0, async () => {
    const gpu = (await dawn).create(setup.flags);
    // Dawn crashes if this is collected.
    Object.assign(globalThis, { gpu });
    const driver = await open(gpu, setup.powerPreference, setup.wishes);
    void driver.lost.then((lost) => own.reply({ lost }));
    process.on('message', (request: Request) => {
      lastRequest = performance.now();
      void own.answer(request.ticket, () => own.perform(driver, request));
    });
    return driver.facts;
  });
}

/** A CommonJS script. */
export function childSource(dawnUrl: string, powerPreference: GPUPowerPreference): string {
  const setup: ChildSetup = { dawnUrl, powerPreference, wishes: WISHES, flags: DAWN_FLAGS, spinMs: SPIN_MS };
  return `const setup = ${JSON.stringify(setup)};
    (${serve})(setup, ${openDriver}, require('node:fs'), import(setup.dawnUrl));`;
}
