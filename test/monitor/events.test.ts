import { describe, expect, it } from 'vitest';
import { DeviceError } from '../../src/core/errors.ts';
import { EVENTS_KEPT } from '../../src/monitor/events.ts';
import { absentHost } from '../../src/sensors/sensors.ts';
import { useFakeTime, watched } from './machine.ts';

useFakeTime();

/** Shows the card each reading for half a second, and gives what a listener heard. */
async function hear(type: string, readings: object[]) {
  const { monitor, gpu, rest, environment } = await watched();
  Object.assign(gpu, readings[0]);
  await environment();
  const heard = [];
  monitor.on(type, (event) => heard.push(event));
  for (const reading of readings) {
    Object.assign(gpu, reading);
    await rest(500);
  }
  const history = monitor.eventHistory().filter((event) => event.type === type);
  return { reasons: heard.map(({ reason }) => reason), heard, history };
}

const each = (name: string, values: unknown[]) => values.map((value) => ({ [name]: value }));

describe('events', () => {
  it.each([
    ['temperatureRising', each('temperatureC', [40, 42, 44, 46, 47]), ['from 40 to 46 °C']],
    ['temperatureFalling', each('temperatureC', [50, 48, 43]), ['from 50 to 43 °C']],
    ['fanStart', each('fanRunning', [true, false, true, true]), ['the fan began to turn']],
    ['powerSpike', each('watts', [100, 110, 400, 410]), ['from 110 to 400 W']],
    ['powerDrop', each('watts', [400, 100, 9, 2]), ['from 400 to 100 W', 'from 100 to 9 W']],
    ['powerStateChange', each('powerState', ['P8', 'P0', 'P0']), ['from P8 to P0']],
    ['thermalThrottling', each('thermalThrottled', [false, true, true]), ['the chip slowed itself to cool down']],
    [
      'powerThrottling',
      each('powerThrottled', [false, true, false, true, false, true]),
      ['the chip slowed itself to keep within its power limit'],
    ],
    [
      'thermalAlert',
      each('temperatureC', [59, 60, 58, 61, 80, 78, 76, 57, 56, 59]),
      ['elevated at 60 °C', 'critical at 80 °C', 'elevated at 76 °C'],
    ],
  ])('reports %s once for each change that matters', async (type, readings, reasons) => {
    expect((await hear(type, readings)).reasons).toEqual(reasons);
  });

  it('keeps how long each lasted, and what was done', async () => {
    const { heard, history } = await hear('thermalAlert', each('temperatureC', [40, 65, 65, 65, 85]));
    expect(heard.map(({ durationMs }) => durationMs)).toEqual([null, null]);
    expect(history).toMatchObject([
      { device: 'cuda:0', durationMs: 1500, action: 'placement counts it as slower' },
      { durationMs: null },
    ]);
  });

  it('bounds the histories', async () => {
    const { monitor, gpu, rest, environment } = await watched();
    await environment();
    monitor.on('powerStateChange', () => {});
    let count = 0;
    Object.defineProperty(gpu, 'powerState', { enumerable: true, get: () => `P${count++ % 2}` });
    await rest(500 * 1300);
    expect([monitor.eventHistory().length, monitor.sensorHistory().length]).toEqual([EVENTS_KEPT, 1200]);
  });

  it('reports a failing device, and how long it was out', async () => {
    const { monitor, card, work } = await watched();
    const heard = [];
    monitor.on('deviceQuarantined', (event) => heard.push(event));
    await work(100);
    card.fault = new DeviceError('it broke');
    await work(1);
    card.fault = undefined;
    expect(await work(3000)).toBe('cuda:0');
    expect(heard).toMatchObject([{ device: 'cuda:0', reason: 'it broke', retryMs: 1000 }]);
    expect(monitor.eventHistory().find(({ type }) => type === 'deviceQuarantined').durationMs).toBeGreaterThan(999);
  });
});

describe('environment', () => {
  it("goes by a chip's own threshold, and by its throttling", async () => {
    const { gpu, environment } = await watched();
    const stateAt = async (reading: object) => {
      Object.assign(gpu, reading);
      const { gpus, thermalStressed } = await environment();
      return [gpus[0].thermal, thermalStressed];
    };
    expect(await stateAt({ throttleC: 89, temperatureC: 70 })).toEqual(['normal', false]);
    expect(await stateAt({ temperatureC: 80 })).toEqual(['elevated', true]);
    expect(await stateAt({ temperatureC: 40, thermalThrottled: true })).toEqual(['critical', true]);
  });

  it('scores health by its worst part, and explains each null', async () => {
    const { gpu, sensed, environment } = await watched();
    gpu.temperatureC = 65;
    sensed.memory = { ...absentHost('').memory, utilization: 0.5 };
    sensed.battery = { level: 0.15, discharging: true };
    const { health, cpu, power, powerConstrained, network, unavailable } = await environment();
    expect(health).toEqual({ score: 0.15, parts: { thermal: 0.5, memory: 1, cpu: null, power: 0.15 } });
    expect([cpu.temperatureC, cpu.thermal, power.watts, powerConstrained]).toEqual([null, 'unknown', 50, true]);
    expect(network).toEqual([]);
    expect(unavailable).toMatchObject({
      'cpu.temperatureC': 'not scripted',
      'health.parts.cpu': 'not scripted',
      network: 'the remote option is not set',
    });
  });
});
