import fc from 'fast-check';
import { expect, it } from 'vitest';
import { OutOfMemoryError } from '../../../src/core/errors.ts';
import { Heap } from '../../../src/devices/wasm/heap.ts';

it('never overlaps live buffers, and is whole again once they are freed', () => {
  const heap = new Heap(false, 1023);
  const actions = fc.array(
    fc.record({ bytes: fc.integer({ min: 1, max: 500_000 }), victim: fc.option(fc.nat(), { freq: 2 }) }),
    { maxLength: 100, size: 'max' },
  );
  fc.assert(
    fc.property(actions, (list) => {
      const live = [];
      for (const { bytes, victim } of list) {
        const address = heap.allocate(bytes);
        expect(live.every(([start, size]) => address >= start + size || address + bytes <= start)).toBe(true);
        live.push([address, bytes]);
        if (victim !== null) heap.free(...live.splice(victim % live.length, 1)[0]);
      }
      for (const [address, bytes] of live) heap.free(address, bytes);
      heap.free(heap.allocate(heap.capacity), heap.capacity);
    }),
    { numRuns: 30 },
  );
});

it('reports a full heap by name, and works afterwards', () => {
  const heap = new Heap(true);
  const held = [0, 1, 2].map(() => heap.allocate(2 ** 30));
  expect(held[2]).toBeGreaterThan(2 ** 31);
  expect(() => heap.allocate(2 ** 30)).toThrow(OutOfMemoryError);
  expect(() => heap.allocate(2 ** 40)).toThrow(OutOfMemoryError);
  heap.free(held[1], 2 ** 30);
  expect(heap.allocate(2 ** 30)).toBe(held[1]);
});
