import { chromium } from 'playwright-core';
import { expect, it, onTestFinished, vi } from 'vitest';
import { pageOf } from '../../src/cli/report/page.ts';
import { sectionsOf } from '../../src/cli/report/sections.ts';
import { executablePath } from '../browser/chromium.ts';
import { awake, useFakeTime, watched } from '../monitor/machine.ts';

const HOSTILE = '</script><img src=x onerror="document.title=1"><!--\u2028$&';

useFakeTime();

it.skipIf(!executablePath)('draws every chart, asks for nothing, and shows names as text', async () => {
  const { monitor, api, gpu } = await watched();
  gpu.temperatureC = 85;
  const results = await awake(monitor.benchmark({ operation: 'matmul', sizes: [256, 512], durationMs: 1 }));
  const findings = {
    devices: (await awake(monitor.devices())).map((device) => ({ ...device, name: HOSTILE, driver: HOSTILE })),
    ...{ results, samples: monitor.sensorHistory(), events: monitor.eventHistory() },
    crossovers: await awake(api.crossovers('matmul')),
  };
  const sections = sectionsOf(
    JSON.parse(JSON.stringify(findings).replaceAll('"cuda:0"', () => JSON.stringify(HOSTILE))),
  );
  const [{ marks }] = sections.find(({ title }) => title === 'Time against size').charts;
  expect(marks.map(({ label }) => label)).toContainEqual(expect.stringContaining(`${HOSTILE} leads`));
  vi.useRealTimers();

  const browser = await chromium.launch({ executablePath });
  onTestFinished(() => browser.close());
  const page = await browser.newPage();
  const noise: unknown[] = [];
  for (const event of ['console', 'pageerror', 'request']) page.on(event, (what) => noise.push(what));
  await page.setContent(pageOf(sections));
  expect(await page.locator('.u-title').allTextContents()).toEqual([
    ...['Roofline of cpu', `Roofline of ${HOSTILE}`],
    ...['matmul', 'Temperature', 'Power', 'Use'],
  ]);
  expect(await page.locator('h2').first().textContent()).toBe(`cpu: ${HOSTILE}`);
  expect(await page.locator('td').allTextContents()).toContain('critical at 85 °C');
  expect([await page.locator('img').count(), await page.title(), noise]).toEqual([0, 'Ridgepoint report', []]);
});
