import koffi from 'koffi';
import { describe, expect, it } from 'vitest';
import { nvidiaReader } from '../../src/sensors/nvidia.ts';
import { settle } from '../../src/sensors/reading.ts';
import { buildNvml, canCompile } from './mock-nvml.ts';

const GIB = 2 ** 30;

function readerOf(library: string) {
  const read = nvidiaReader(library);
  return async () => settle({ gpus: await read() });
}

it('says that the driver is missing', async () => {
  const { gpus, unavailable } = await readerOf('libno-such-nvml.so.1')();
  expect(gpus).toBeNull();
  expect(unavailable.gpus).toMatch(/no NVIDIA driver.*libno-such-nvml/);
});

describe.skipIf(!canCompile)('on a mock NVML (needs gcc)', () => {
  it('reads the cards that it may, and follows them as they change and fail', async () => {
    const library = buildNvml();
    const mock = (name: string, ...args: number[]) =>
      koffi.load(library).func(`int mock${name}(${args.map(() => 'int')})`)(...args);
    const read = readerOf(library);
    const { gpus, unavailable } = await read();
    expect(gpus).toHaveLength(2);
    expect(gpus[0]).toEqual({
      ...{ name: 'Mock 0', pciBusId: '0000:3b:00.0', utilization: 0.37, clockMHz: 1755, memoryClockMHz: 3201 },
      memory: { totalBytes: 80 * GIB, usedBytes: 6 * GIB, freeBytes: 73 * GIB },
      ...{ temperatureC: 41, throttleC: 87, shutdownC: 95, fanRunning: true },
      ...{ watts: 118.5, limitWatts: 700, energyJoules: 0, volts: null },
      ...{ thermalThrottled: false, powerThrottled: false, powerBraked: false, powerState: 'P0' },
      powerStates: [
        { name: 'P0', minClockMHz: 210, maxClockMHz: 1980, memoryClockMHz: 3201 },
        { name: 'P8', minClockMHz: 210, maxClockMHz: 645, memoryClockMHz: 405 },
      ],
    });
    expect(gpus[1]).toMatchObject({
      name: 'Mock 2',
      throttleC: 92,
      fanRunning: null,
      energyJoules: null,
      watts: 118.5,
    });
    expect(unavailable['gpus.1.fanRunning']).toBe('nvmlDeviceGetFanSpeed: the card does not support it');
    expect(unavailable['gpus.1.powerState']).toBe('the driver does not know it');

    const refusals = mock('Refusals');
    mock('Spend', 250);
    mock('Heat', 88);
    for (const [bits, flags] of [
      [0x4, { thermalThrottled: false, powerThrottled: true, powerBraked: false }],
      [0x20, { thermalThrottled: true, powerThrottled: false }],
      [0x40 | 0x80, { thermalThrottled: true, powerThrottled: true, powerBraked: true }],
    ] as const) {
      mock('Reasons', bits);
      expect((await read()).gpus[0]).toMatchObject({ ...flags, temperatureC: 88, energyJoules: 250 });
    }
    expect(mock('Refusals')).toBe(refusals);

    mock('Fault', 15);
    const fallen = await read();
    expect(fallen.gpus[0]).toMatchObject({ temperatureC: null, watts: null, memory: null, energyJoules: null });
    expect(fallen.unavailable['gpus.0.watts']).toMatch(/fallen off the bus/);

    // A driver that is loaded again counts from zero.
    mock('Fault', 0);
    mock('Spend', -1_000_000);
    expect((await read()).gpus[0]).toMatchObject({ temperatureC: 88, energyJoules: 250 });
    mock('Spend', 50);
    expect((await read()).gpus[0].energyJoules).toBe(300);
  });

  it('does without the functions that an old driver lacks', async () => {
    const { gpus, unavailable } = await readerOf(buildNvml('-DOLD'))();
    expect(gpus[0].memory).toEqual({ totalBytes: 80 * GIB, usedBytes: 7 * GIB, freeBytes: 73 * GIB });
    expect(unavailable['gpus.0.powerStates']).toMatch(/the driver is too old/);
  });

  it('says why the library does not start', async () => {
    const { unavailable } = await readerOf(buildNvml('-DINIT=18'))();
    expect(unavailable.gpus).toBe('nvmlInit_v2: the library does not match the driver');
  });
});
