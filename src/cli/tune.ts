import { type Command, Option } from 'commander';
import { ArgumentError } from '../core/errors.ts';
import { decodeText } from '../core/text.ts';
import { formatMs } from '../dispatch/explanation.ts';
import { withFile } from '../files/access.ts';
import { nodeAccess } from '../files/node-access.ts';
import { naming } from '../formats/bytes.ts';
import { SUITE } from '../graph/suite.ts';
import type { ImportedTuning, Ridgepoint, Tensor, TunedStep } from '../node.ts';
import { MAX_SNAPSHOT_LENGTH } from '../tune/snapshot.ts';
import { type CommonOptions, deviceOption, jsonOption, parseInteger, withRuntime } from './options.ts';
import { figure, progress, report, table } from './output.ts';
import { openWorkload, takingWorkload, type WorkloadOptions } from './workload.ts';

interface TuneOptions extends CommonOptions, WorkloadOptions {
  readonly budget?: number;
  readonly export?: string;
  readonly import?: string;
  readonly clear?: boolean;
}

interface TuneReport {
  cleared?: true;
  imported?: ImportedTuning[];
  tuned?: TunedStep[];
  exported?: string;
}

/** The standard operations at their medium size, in the words that a user would type. */
function standardWork(): [string[], WorkloadOptions][] {
  return Object.entries(SUITE).map(([name, { shapes, sizes }]) => [
    [name === 'matvec' ? 'matmul' : name, ...shapes(sizes[1]).map((shape) => shape.join('x'))],
    name === 'conv2d' ? { padding: 1 } : {},
  ]);
}

async function tuneWork(api: Ridgepoint, words: string[], options: TuneOptions): Promise<TunedStep[]> {
  const tensors: Tensor[] = [];
  for (const [work, settings] of words.length > 0 ? [[words, options] as const] : standardWork()) {
    tensors.push(...Object.values(await (await openWorkload(api, work, settings)).build()));
  }
  return api.tune(tensors, {
    budgetMs: options.budget,
    onProgress: ({ done, total, ops, device, candidatesTried, bestMs }) =>
      progress(
        `${done + 1}/${total} ${ops.join(', ')} on ${device}: ${candidatesTried} tried, best ${formatMs(bestMs)}`,
      ),
  });
}

function importFile(api: Ridgepoint, path: string): Promise<ImportedTuning[]> {
  return withFile('tune', nodeAccess, path, async (file) => {
    // One byte past the limit is enough to be refused for it.
    const bytes = new Uint8Array(Math.min(file.size, MAX_SNAPSHOT_LENGTH + 1));
    await file.read(bytes, 0);
    return api.importTuning(decodeText(bytes));
  });
}

function describeTuned(steps: readonly TunedStep[]): string {
  return table(
    ['Step', 'Sizes', 'Device', 'Tried', 'Time', 'Over default', 'GFLOP/s', 'GB/s', 'Kernel'],
    steps.map((step) => [
      step.ops.join(', '),
      step.sizes.map(figure).join(' '),
      step.device,
      `${step.candidatesTried}${step.tuning === 'tuned' ? ' (all)' : ''}`,
      formatMs(step.predictedMs),
      `${step.speedUp.toFixed(2)}×`,
      step.gflopsPerSecond === null ? '-' : figure(step.gflopsPerSecond),
      step.gigabytesPerSecond === null ? '-' : figure(step.gigabytesPerSecond),
      step.kernel,
    ]),
  );
}

function describe({ cleared, imported, tuned, exported }: TuneReport): string {
  const rows = imported?.map(({ device, steps, isCurrent }) => [
    device,
    steps,
    isCurrent ? 'yes' : 'no: made by another release',
  ]);
  const parts = [
    cleared && 'Cleared the tuning cache.',
    rows && table(['Imported for', 'Steps', 'Usable'], rows),
    tuned && describeTuned(tuned),
    exported && `Exported to ${exported}.`,
  ];
  return parts.filter(Boolean).join('\n');
}

async function tune(api: Ridgepoint, words: string[], options: TuneOptions): Promise<void> {
  const { clear, import: source, export: target } = options;
  if (clear && source !== undefined)
    throw new ArgumentError('--clear and --import are separate commands, so that a bad file loses nothing');
  const done: TuneReport = {};
  if (clear) done.cleared = await api.clearTuning().then(() => true as const);
  if (source !== undefined) done.imported = await importFile(api, source);
  if (words.length > 0 || !(clear || source !== undefined || target !== undefined))
    done.tuned = await tuneWork(api, words, options);
  if (target !== undefined) {
    const bytes = new TextEncoder().encode(await api.exportTuning());
    await naming(`tune: ${target}`, () => nodeAccess.replace(target, (sink) => sink(bytes)));
    done.exported = target;
  }
  report(options, done, describe);
}

export function registerTune(program: Command): void {
  const command = program
    .command('tune')
    .summary('find the fastest kernels now')
    .description(
      'Race the kernels of an operation or a model on every device, and keep the winners. Given nothing, it tunes the standard operations.',
    )
    .addOption(
      new Option('--budget <ms>', 'the time for each step on each device (default: 2000)').argParser(parseInteger),
    )
    .option('--export <file>', 'write the cache to a tuning file')
    .option('--import <file>', 'merge a tuning file into the cache')
    .option('--clear', 'empty the cache')
    .addOption(deviceOption())
    .addOption(jsonOption());
  takingWorkload(command).action((words: string[], options: TuneOptions) =>
    withRuntime(options, (api) => tune(api, words, options)),
  );
}
