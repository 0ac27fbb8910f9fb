import { type Command, Option } from 'commander';
import { formatMs } from '../dispatch/explanation.ts';
import { STRATEGIES } from '../dispatch/strategy.ts';
import type { ExplainedStep, Explanation } from '../node.ts';
import { type CommonOptions, deviceOption, jsonOption, withRuntime } from './options.ts';
import { figure, oneLine, progress, report, table } from './output.ts';
import { openWorkload, takingWorkload, type WorkloadOptions } from './workload.ts';

interface ExplainOptions extends CommonOptions, WorkloadOptions {
  readonly strategy?: (typeof STRATEGIES)[number];
}

function describeStep(step: ExplainedStep, totalMs: number): string {
  const { flops, bytes, intensity } = step.workload;
  const time = (ms: number | null): string => (ms === null ? '-' : formatMs(ms));
  const offers = [{ ...step, totalMs, note: `chosen: ${step.kernel}` }, ...step.alternatives];
  return [
    `${step.ops.join(', ')}: ${figure(flops / 1e6)} MFLOP, ${figure(bytes / 1e6)} MB, ${figure(intensity)} FLOP per byte`,
    table(
      ['Device', 'Step', 'First call, in all', 'From', 'Note'],
      offers.map((offer) => [offer.device, time(offer.predictedMs), time(offer.totalMs), offer.basis, offer.note]),
    ),
    oneLine(`${step.device}: ${step.reason}`),
  ].join('\n');
}

function describe({ steps, predictedMs }: Explanation): string {
  return steps.map((step) => describeStep(step, predictedMs)).join('\n\n') || 'There is nothing to compute.';
}

export function registerExplain(program: Command): void {
  const command = program
    .command('explain')
    .summary('predict where work would run, without running it')
    .description(
      "Show each device's prediction for an operation or a model, the choice and the reason. The work is not run.",
    )
    .addOption(new Option('--strategy <name>', 'what to place the work for').choices(STRATEGIES))
    .addOption(deviceOption())
    .addOption(jsonOption());
  takingWorkload(command).action((words: string[], options: ExplainOptions) =>
    withRuntime(options, async (api) => {
      const results = await (await openWorkload(api, words, options)).build();
      progress('opening devices');
      report(
        options,
        await api.plan(Object.values(results), { strategy: options.strategy, everyDevice: true }),
        describe,
      );
    }),
  );
}
