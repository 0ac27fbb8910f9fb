import { access, constants, stat } from 'node:fs/promises';
import { dirname } from 'node:path';
import type { Command } from 'commander';
import { FileError } from '../core/errors.ts';
import { nodeAccess } from '../files/node-access.ts';
import { naming } from '../formats/bytes.ts';
import { SUITE, type SuiteName } from '../graph/suite.ts';
import type { BenchmarkResult, Ridgepoint } from '../node.ts';
import { durationOption, runBenchmark } from './bench.ts';
import { measureDevices } from './devices.ts';
import { type CommonOptions, deviceOption, jsonOption, withRuntime } from './options.ts';
import { oneLine, report } from './output.ts';
import { pageOf } from './report/page.ts';
import { type Findings, sectionsOf } from './report/sections.ts';

interface ReportOptions extends CommonOptions {
  readonly output: string;
  readonly duration?: number;
}

/** The suite's sizes, with one more between each two. */
function sizesOf(operation: SuiteName): number[] {
  const [small, medium, large] = SUITE[operation].sizes;
  const between = (a: number, b: number): number => 4 * Math.round(Math.sqrt(a * b) / 4);
  return [small, between(small, medium), medium, between(medium, large), large];
}

async function gather(api: Ridgepoint, durationMs: number | undefined): Promise<Findings> {
  // A listener has the sensors read from the first moment.
  api.on('thermalAlert', () => {});
  await measureDevices(api);
  const results: BenchmarkResult[] = [];
  for (const operation of Object.keys(SUITE) as SuiteName[])
    results.push(...(await runBenchmark(api, { operation, sizes: sizesOf(operation), durationMs })));
  // Taken now, since the run may have raised a peak.
  const devices = await api.devices();
  const [samples, events] = [api.sensorHistory(), api.eventHistory().filter(({ type }) => type !== 'deviceOpened')];
  return { devices, results, samples, events, crossovers: await api.crossovers() };
}

async function checkWritable(path: string): Promise<void> {
  await access(dirname(path), constants.W_OK).catch((error) => {
    throw new FileError(`its folder cannot be written to (${error.code})`);
  });
  if ((await stat(path).catch(() => undefined))?.isDirectory()) throw new FileError('it is a folder');
}

export function registerReport(program: Command): void {
  program
    .command('report')
    .summary('benchmark the machine and draw the results')
    .description(
      "Run the benchmark suite, and write one page with each device's roofline, time against size, heat and power.",
    )
    .requiredOption('-o, --output <file>', 'the HTML file to write')
    .addOption(durationOption())
    .addOption(deviceOption())
    .addOption(jsonOption())
    .action((options: ReportOptions) =>
      withRuntime(options, async (api) => {
        const name = `report: ${options.output}`;
        // A bad path is refused before the long run.
        await naming(name, () => checkWritable(options.output));
        const findings = await gather(api, options.duration);
        const page = new TextEncoder().encode(pageOf(sectionsOf(findings)));
        await naming(name, () => nodeAccess.replace(options.output, async (sink) => sink(page)));
        report(options, findings, () => `Wrote ${oneLine(options.output)}.`);
      }),
    );
}
