/** Runs the built package (`npm run build`) in Chromium, as production builds of stock Vite and webpack. */
import { cpSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { promisify } from 'node:util';
import { type Browser, chromium } from 'playwright-core';
import { build, preview } from 'vite';
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from 'vitest';
import webpack from 'webpack';
import * as browserEntry from '../../src/browser.ts';
import * as nodeEntry from '../../src/node.ts';
import { executablePath } from './chromium.ts';

const ISOLATION = { 'Cross-Origin-Opener-Policy': 'same-origin', 'Cross-Origin-Embedder-Policy': 'require-corp' };
const LAYER = {
  values: [
    [0, 1],
    [1, 3],
  ],
  halves: [
    [0.5, 0.5],
    [0.5, 0.5],
  ],
};

it('exports the same names as in Node', () => {
  expect(Object.keys(browserEntry).sort()).toEqual(Object.keys(nodeEntry).sort());
});

it('holds no Node module', () => {
  const files = readdirSync('dist/browser', { recursive: true, encoding: 'utf8' }).filter((name) =>
    name.endsWith('.js'),
  );
  expect(files.length).toBeGreaterThan(0);
  for (const name of files)
    expect(readFileSync(join('dist/browser', name), 'utf8'), name).not.toMatch(/["']node:|koffi/);
});

describe.skipIf(!executablePath)('in Chromium', () => {
  const root = mkdtempSync(join(tmpdir(), 'ridgepoint-app-'));
  let browser: Browser;

  beforeAll(async () => {
    cpSync('test/browser/app', root, { recursive: true });
    mkdirSync(join(root, 'node_modules'));
    symlinkSync(resolve('.'), join(root, 'node_modules', 'ridgepoint'), 'junction');
    await build({ root, logLevel: 'error', build: { outDir: 'vite' } });
    browser = await chromium.launch({ executablePath, args: ['--enable-unsafe-webgpu'] });
  });

  afterAll(async () => {
    await browser?.close();
    rmSync(root, { recursive: true });
  });

  /** Anything that the page logs or throws fails the test. */
  async function visit(outDir: string, isolated: boolean, initScript = '') {
    const headers = isolated ? ISOLATION : {};
    const server = await preview({
      root,
      logLevel: 'error',
      build: { outDir },
      preview: { host: '127.0.0.1', port: 0, headers },
    });
    const page = await browser.newPage();
    const noise: string[] = [];
    page.on('console', (message) => noise.push(message.text())).on('pageerror', (error) => noise.push(error.message));
    onTestFinished(async () => {
      await page.close();
      await server.close();
      expect(noise).toEqual([]);
    });
    await page.addInitScript(initScript);
    await page.goto(server.resolvedUrls.local[0]);
    const call = (where, ...values) => page.evaluate(([place, given]) => window[place](...given), [where, values]);
    return { page, call };
  }

  async function expectLayers(call) {
    for (const where of ['inPage', 'inWorker']) {
      for (const device of ['wasm', 'webgpu:0'])
        expect(await call(where, 'layer', device)).toEqual({ ...LAYER, device });
    }
  }

  it.each([true, false])('computes on both devices, in the page and in a worker: isolated %s', async (isolated) => {
    await expectLayers((await visit('vite', isolated)).call);
  });

  it.each([true, false])('leaves the main thread free, with threads only if isolated: %s', async (isolated) => {
    const { page, call } = await visit('vite', isolated);
    const { values, ticks } = await call('inPage', 'longProducts');
    expect(values).toEqual([512]);
    expect(ticks).toBeGreaterThan(2);
    expect(page.workers().length > 0).toBe(isolated);
  });

  it('remembers its measurements after a reload', async () => {
    const { page, call } = await visit('vite', false);
    const first = await call('inPage', 'basisThenRun');
    await page.reload();
    expect(first).toBe('estimate');
    expect(['history', 'regression']).toContain(await call('inPage', 'basisThenRun'));
  });

  it('gives right data or a named error when the GPU is lost, and then works', async () => {
    const { outcome, after } = await (await visit('vite', false)).call('inPage', 'loseDevice');
    expect(['right', 'DATA_LOST', 'DEVICE_LOST']).toContain(outcome);
    expect(after).toEqual([2]);
  });

  it('reads Compute Pressure, and says what a page cannot know', async () => {
    const { page, call } = await visit('vite', false);
    const tools = await page.context().newCDPSession(page);
    await tools.send('Emulation.setPressureSourceOverrideEnabled', { source: 'cpu', enabled: true });
    await tools.send('Emulation.setPressureStateOverride', { source: 'cpu', state: 'critical' });
    const { cpu, health, unavailable } = await call('inPage', 'sense');
    expect([cpu.pressure, health.parts.cpu, cpu.temperatureC]).toEqual(['critical', 0, null]);
    expect(unavailable['cpu.temperatureC']).toBe('browsers do not expose it');
  });

  it('works under webpack', async () => {
    const path = join(root, 'webpack');
    const stats = await promisify(webpack)({
      mode: 'production',
      context: root,
      entry: './main.js',
      // The package is minified already, and doing it again takes longer than all the other tests.
      optimization: { minimize: false },
      output: { path, publicPath: '/' },
    });
    expect(stats.compilation.errors).toEqual([]);
    cpSync(join(root, 'index.html'), join(path, 'index.html'));
    const { page, call } = await visit('webpack', true);
    await expectLayers(call);
    expect((await call('inPage', 'longProducts')).values).toEqual([512]);
    expect(page.workers().length).toBeGreaterThan(0);
  });

  // A software adapter takes seconds to compile each size's kernel.
  it('runs the example to its end in a browser with no WebGPU', async () => {
    await build({ root: 'examples/browser', logLevel: 'error', build: { outDir: join(root, 'example') } });
    const { page } = await visit('example', true, 'delete Navigator.prototype.gpu');
    await page.getByText(/^(Done|Failed)/).waitFor({ timeout: 60_000 });
    expect(await page.getByRole('status').textContent()).toMatch(/^Done/);
    expect(await page.locator('#devices').textContent()).toMatch(/has no WebGPU/);
    expect(await page.locator('#steps tbody tr').count()).toBeGreaterThan(4);
  });
});
