import { Argument, type Command, Option } from 'commander';
import { formatMs } from '../dispatch/explanation.ts';
import { SUITE, type SuiteName } from '../graph/suite.ts';
import type { BenchmarkOptions, BenchmarkResult, Ridgepoint } from '../node.ts';
import { type CommonOptions, deviceOption, jsonOption, parseInteger, withRuntime } from './options.ts';
import { figure, progress, report, table } from './output.ts';
import { joules, percent } from './units.ts';

interface BenchOptions extends CommonOptions {
  readonly duration?: number;
}

export const RESULT_COLUMNS = [
  'Operation',
  'Size',
  'Device',
  'Call',
  'Kernel',
  'GFLOP/s',
  'GB/s',
  'Of peak',
  'Bound',
  'Energy',
  'From',
];

export function cellsOf(result: BenchmarkResult): string[] {
  return [
    ...[result.operation, result.size.toLocaleString('en-US'), result.device],
    ...[result.callMs, result.kernelMs].map(formatMs),
    ...[result.gflopsPerSecond, result.gigabytesPerSecond].map(figure),
    ...[percent(result.shareOfPeak), result.bound, joules(result.joules), result.energyBasis],
  ];
}

export function durationOption(): Option {
  return new Option(
    '--duration <ms>',
    'the time for each case; from 2000, energy is read from counters (default: 100)',
  ).argParser(parseInteger);
}

export function runBenchmark(api: Ridgepoint, options: BenchmarkOptions): Promise<BenchmarkResult[]> {
  return api.benchmark({
    ...options,
    onProgress: (next) => progress(`${next.done + 1}/${next.total} ${next.operation} ${next.size} on ${next.device}`),
  });
}

export function registerBench(program: Command): void {
  program
    .command('bench')
    .summary('time the standard operations on every device')
    .description('Time the suite, or one operation, on every device, with the operands already there.')
    .addArgument(new Argument('[operation]', 'by default, all').choices(Object.keys(SUITE)))
    .addArgument(
      new Argument('[sizes...]', 'by default, a small, a medium and a large one').argParser(
        (size: string, earlier: number[] = []) => [...earlier, parseInteger(size)],
      ),
    )
    .addOption(durationOption())
    .addOption(deviceOption())
    .addOption(jsonOption())
    .action((operation: SuiteName | undefined, sizes: number[], options: BenchOptions) =>
      withRuntime(options, async (api) => {
        progress('measuring devices');
        const settings = { operation, sizes: sizes.length > 0 ? sizes : undefined, durationMs: options.duration };
        report(options, await runBenchmark(api, settings), (results) => table(RESULT_COLUMNS, results.map(cellsOf)));
      }),
    );
}
