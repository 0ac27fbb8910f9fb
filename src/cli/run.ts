import { inspect } from 'node:util';
import type { Command } from 'commander';
import { ArgumentError } from '../core/errors.ts';
import { formatShape } from '../core/shape.ts';
import { formatOfName } from '../files/file-functions.ts';
import type { Ridgepoint, Tensor } from '../node.ts';
import { type CommonOptions, deviceOption, jsonOption, withRuntime } from './options.ts';
import { figure, oneLine, print, progress, report } from './output.ts';
import { describeSearches, runSearches } from './search-demo.ts';
import { openWorkload, takingWorkload, type WorkloadOptions } from './workload.ts';

interface RunOptions extends CommonOptions, WorkloadOptions {
  readonly output?: string;
  readonly explain?: boolean;
}

/** More values than this belong in a file. */
const MAX_JSON_VALUES = 10_000;

/** JSON has no NaN or infinity, and would write each as null. */
function spelled(values: unknown): unknown {
  if (Array.isArray(values)) return values.map(spelled);
  return typeof values === 'number' && !Number.isFinite(values) ? String(values) : values;
}

async function saveResults(api: Ridgepoint, path: string, results: Record<string, Tensor>): Promise<void> {
  const tensors = Object.values(results);
  if (formatOfName(path) !== 'npy') return api.save(path, results);
  if (tensors.length === 1) return api.save(path, tensors[0]);
  throw new ArgumentError(
    `${path} can hold one tensor, but the results are ${Object.keys(results).join(', ')}: use .npz`,
  );
}

async function runWork(api: Ridgepoint, words: readonly string[], options: RunOptions): Promise<void> {
  const { output } = options;
  // A bad name is refused before the work, which may be long.
  if (output !== undefined) formatOfName(output);
  progress('reading');
  const workload = await openWorkload(api, words, options);
  progress(`running ${workload.label}`);
  const start = performance.now();
  const results = await workload.build();
  const entries = Object.entries(results);
  await api.ready(...Object.values(results));
  const elapsedMs = performance.now() - start;
  const explanation = options.explain ? await entries[0][1].explain() : undefined;
  if (output !== undefined) await saveResults(api, output, results);

  if (options.json) {
    const described = entries.map(async ([name, tensor]) => {
      const values =
        output === undefined && tensor.size <= MAX_JSON_VALUES ? spelled(await tensor.toArray()) : undefined;
      return { name, dtype: tensor.dtype, shape: tensor.shape, values };
    });
    return report(options, { results: await Promise.all(described), output, elapsedMs, explanation }, String);
  }
  for (const [name, tensor] of entries) {
    print(`${oneLine(name)}: ${tensor.dtype} ${formatShape(tensor.shape)}`);
    if (output === undefined) print(inspect(await tensor.data(), { maxArrayLength: 20, breakLength: 100 }));
  }
  print(
    `Computed in ${figure(elapsedMs)} ms, compiling included${output === undefined ? '' : `, and saved to ${output}`}.`,
  );
  if (explanation) print(String(explanation));
}

export function registerRun(program: Command): void {
  const command = program
    .command('run')
    .summary('run an operation or an ONNX model')
    .description('Run an operation or an ONNX model. Given nothing, it runs a similarity search on data that it makes.')
    .option('-o, --output <file>', 'save the results as .npy, .npz or .safetensors')
    .option('--explain', 'say where each step ran, and why')
    .addOption(deviceOption())
    .addOption(jsonOption());
  takingWorkload(command).action((words: string[], options: RunOptions) =>
    withRuntime(options, async (api) => {
      const isAboutWork = Object.keys(options).some((name) => name !== 'device' && name !== 'json');
      if (words.length > 0 || isAboutWork) return runWork(api, words, options);
      report(options, await runSearches(api), describeSearches);
    }),
  );
}
