import type { Command } from 'commander';
import { nodeAccess } from '../files/node-access.ts';
import { naming } from '../formats/bytes.ts';
import type { Ridgepoint } from '../node.ts';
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

async function gather(api: Ridgepoint, durationMs: number | undefined): Promise<Findings> {
  // A listener has the sensors read from the first moment.
  api.on('thermalAlert', () => {});
  const devices = await measureDevices(api);
  const results = await runBenchmark(api, { durationMs });
  await api.environment();
  const [samples, events] = [api.sensorHistory(), api.eventHistory().filter(({ type }) => type !== 'deviceOpened')];
  return { devices, results, samples, events, crossovers: await api.crossovers() };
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
        let findings: Findings | undefined;
        // The file is opened first, so that a bad path is refused before the long run.
        await naming(`report: ${options.output}`, () =>
          nodeAccess.replace(options.output, async (sink) => {
            findings = await gather(api, options.duration);
            await sink(new TextEncoder().encode(pageOf(sectionsOf(findings))));
          }),
        );
        report(options, findings, () => `Wrote ${oneLine(options.output)}.`);
      }),
    );
}
