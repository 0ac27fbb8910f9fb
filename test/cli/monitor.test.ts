import { execFile, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { afterAll, describe, expect, it, onTestFinished } from 'vitest';
import { buildNvml, canCompile } from '../sensors/mock-nvml.ts';
import { ridgepoint } from './command.ts';

const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-'));
afterAll(() => rmSync(folder, { recursive: true }));

const hasScript = process.platform === 'linux' && spawnSync('script', ['--version']).status === 0;

/** The cards' name tries to clear the screen and set the window's title. */
function withHostileCards() {
  const library = buildNvml(String.raw`-DNAME="Evil\033[2J\033]0;title\a\nCard"`);
  return { env: { ...process.env, LD_LIBRARY_PATH: dirname(library) } };
}

describe('ridgepoint top', () => {
  it('prints one reading as JSON', async () => {
    const reading = JSON.parse((await ridgepoint('top', '--json')).stdout);
    expect(Object.keys(reading)).toEqual(
      expect.arrayContaining(['cpu', 'memory', 'gpus', 'power', 'network', 'health']),
    );
    expect(reading.memory.utilization).toBeGreaterThan(0);
    const unexplained = Object.keys(reading.cpu).filter((name) => !reading.unavailable[`cpu.${name}`]);
    expect(unexplained.map((name) => reading.cpu[name])).not.toContain(null);
  });

  it.skipIf(!canCompile || !hasScript)('draws on a terminal, keeps names as text, and quits on q', async () => {
    const command = `"${process.execPath}" dist/cli.js top --interval 100`;
    const child = spawn('script', ['--quiet', '--return', '--command', command, '/dev/null'], withHostileCards());
    onTestFinished(() => void child.kill());
    let screen = '';
    const closed = once(child, 'close');
    child.stdout.on('data', (text) => {
      screen += text;
    });
    while (!screen.includes('q quits')) await once(child.stdout, 'data');
    child.stdin.write('q');
    expect((await closed)[0]).toBe(0);
    expect(screen).toContain('Evil [2J ]0;title Card 0, P0, 1755 MHz, limit 700 W');
    expect(screen).toMatch(/gpu:0 .* 37% .* 8% of 80 GiB .* 41 °C .* 119 W .* normal/);
    expect(screen).toContain('\x1b[?25h\x1b[?1049l');
    expect(screen).not.toContain('\x1b]');
  });
});

it.skipIf(!canCompile)('lets a script with a listener and a card end by itself', async () => {
  const script = `const { on, environment } = await import('./dist/node.js');
    on('thermalAlert', () => {});
    console.log((await environment()).gpus.length);`;
  const { stdout } = await promisify(execFile)(
    process.execPath,
    ['--input-type=module', '-e', script],
    withHostileCards(),
  );
  expect(stdout).toMatch(/2/);
});

it.each([
  [['top', '--interval', '1'], /--interval must be from 100/],
  [['bench', 'relu', '0'], /sizes must be a list of whole numbers above 0/],
  [['devices', '--device', 'cuda:99'], /cuda:99 is not available/],
  [['report', '-o', join(folder, 'absent', 'page.html')], /page\.html: its folder cannot be written to/],
])('refuses %j in one line', async (args, message) => {
  const { code, stderr } = await ridgepoint(...args);
  expect([code, stderr.split('\n').length]).toEqual([1, 2]);
  expect(stderr).toMatch(message);
});

it('describes and times a real device', async () => {
  const device = ['--device', 'wasm'];
  expect((await ridgepoint('devices', ...device)).stdout).toMatch(/^wasm: .*Peak +f32 [\d.]+ .FLOP\/s.*Heat/s);
  const [result] = JSON.parse(
    (await ridgepoint('bench', 'matmul', '96', '--duration', '5', '--json', ...device)).stdout,
  );
  expect(result).toMatchObject({ operation: 'matmul', size: 96, device: 'wasm' });
  expect(result.gflopsPerSecond * result.kernelMs * 1e6).toBeCloseTo(2 * 96 ** 3);
});
