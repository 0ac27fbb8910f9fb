/**
 * The usual launch of a warm plan on the host: its inputs and packed forms are there, and the pool has its buffers.
 * It needs none of the waiting in `launching.ts`, which costs as much as a small kernel.
 */
import type { HostBuffer } from '../core/host-buffer.ts';
import type { DeviceBuffer, Routine } from '../devices/device.ts';
import { type Memory, TINY_BYTES } from '../memory/memory.ts';
import type { Block, Space } from '../memory/space.ts';
import type { Storage } from '../memory/storage.ts';

const NO_SCRATCH: readonly Block[] = [];

/** A launch's buffers, with a hole for the output and none for scratch, if all of them are on the host. */
export function presentBuffers(
  memory: Memory,
  { forms }: Routine,
  inputs: readonly number[],
  storages: readonly (Storage | undefined)[],
): DeviceBuffer[] | undefined {
  const buffers = new Array<DeviceBuffer>(1 + inputs.length + forms.length);
  for (let index = 0; index < inputs.length; index++) {
    const buffer = (storages[inputs[index]] as Storage).bufferOn(memory.host);
    if (buffer === undefined) return undefined;
    buffers[1 + index] = buffer;
  }
  for (let index = 0; index < forms.length; index++) {
    const storage = storages[inputs[forms[index].input]] as Storage;
    const copy = storage.residence?.find(memory.host, forms[index].key);
    if (copy === undefined) return undefined;
    memory.touch(storage);
    buffers[1 + inputs.length + index] = copy.block.buffer;
  }
  return buffers;
}

export function giveBack(blocks: readonly Block[]): void {
  for (let index = 0; index < blocks.length; index++) blocks[index].space.release(blocks[index]);
}

/** All of it, or none. */
export function pooledScratch(host: Space, { scratch }: Routine): readonly Block[] | undefined {
  if (scratch.length === 0) return NO_SCRATCH;
  const blocks: Block[] = [];
  for (let index = 0; index < scratch.length; index++) {
    const block = host.reuse(scratch[index] || 1);
    if (block === undefined) return void giveBack(blocks);
    blocks.push(block);
  }
  return blocks;
}

/** Memory for an output, if there is some at hand. One that dies with its evaluation needs no residence. */
export function outputAtHand(memory: Memory, output: Storage, isResult: boolean): HostBuffer | undefined {
  const { host } = memory;
  const { byteLength } = output;
  const isTiny = byteLength < TINY_BYTES;
  if (!isResult) output.borrowed = host.reuse(byteLength) ?? (isTiny ? (host.grow(byteLength) as Block) : undefined);
  output.own = (output.borrowed?.buffer as HostBuffer) ?? (isTiny ? memory.allocateHost(byteLength) : undefined);
  return output.own;
}
