/** One runtime: an engine with its options and listeners, and what the layers above it build on. */

import { Emitter } from '../core/events.ts';
import type { HostBuffer, HostTensor } from '../core/host-buffer.ts';
import type { Platform } from '../devices/platform.ts';
import type { DeviceEvent } from '../dispatch/fleet.ts';
import { USES_BEFORE_PACKING } from '../graph/trace.ts';
import type { Storage } from '../memory/storage.ts';
import { Engine } from './engine.ts';
import { Handle } from './handle.ts';
import { allocateHost, hostNode } from './leaves.ts';
import { checkOptions, type Options } from './options.ts';
import { Request } from './request.ts';
import { Tensor } from './tensor.ts';

export class Runtime {
  readonly engine: Engine;
  readonly events = new Emitter<DeviceEvent>();
  /** Called many times a millisecond while there is work, so it has to be cheap. */
  onWork: (() => void) | undefined = undefined;
  readonly #defaults: Options;
  #chosen: Options = {};

  /** `defaults` come from the environment, and apply wherever an option is not set. */
  constructor(platform: Platform, defaults: Options, options: Options) {
    this.engine = new Engine(platform, { report: (event) => this.events.emit(event), working: () => this.onWork?.() });
    this.#defaults = checkOptions(defaults);
    this.configure(options);
  }

  configure(options: Options): void {
    const merged = Object.entries({ ...this.#chosen, ...checkOptions(options) });
    this.#chosen = Object.fromEntries(merged.filter(([, value]) => value !== undefined));
    this.engine.configure({ ...this.#defaults, ...this.#chosen });
  }

  readonly allocateHost = (byteLength: number): HostBuffer => allocateHost(this.engine, byteLength);

  /** The tensor takes over the memory. */
  fromHost(host: HostTensor): Tensor {
    return new Tensor(this.engine, hostNode(this.engine, host));
  }

  /** For computed weights: packs them at their first use, which spares compiling kernels for the uses before. */
  expectReuse(tensor: Tensor): void {
    const node = Handle.nodeOf('expectReuse', tensor, this.engine);
    const storage = node.stored as Storage | undefined;
    while (storage && storage.productUses < USES_BEFORE_PACKING) this.engine.noteOperand(storage, node);
  }

  /** The result may be the tensor's own memory, so it must not be written. */
  async toHost(tensor: Tensor, op = 'save'): Promise<HostTensor> {
    const node = Handle.nodeOf(op, tensor, this.engine);
    const { dtype, shape, byteLength } = node;
    const storage = node.stored as Storage | undefined;
    if (storage?.own) {
      // The caller may still be reading it after the tensor is disposed, so it must never return to the pool.
      storage.ownBlock = undefined;
      return { dtype, shape, data: storage.own };
    }
    const request = new Request([node], true);
    request.target = this.allocateHost(byteLength);
    await this.engine.evaluate(request);
    return { dtype, shape, data: request.target };
  }
}
