/** A runtime as users see it: plain functions, which need no `this`. */

import { checkOptionTypes } from '../core/arguments.ts';
import { paced } from '../core/pacing.ts';
import type { Crossover } from '../dispatch/crossovers.ts';
import type { SuiteName } from '../graph/suite.ts';
import type { Analysis, AnalyzeOptions } from './analysis.ts';
import { type TensorFunctions, tensorFunctions } from './functions.ts';
import { Handle } from './handle.ts';
import type { OptionChanges } from './options.ts';
import type { Runtime } from './runtime.ts';
import { scope } from './scope.ts';
import type { Tensor } from './tensor.ts';
import { type TuningFunctions, tuningFunctions } from './tuning.ts';

export interface RuntimeFunctions extends TensorFunctions, TuningFunctions {
  /** Sparsity, symmetry, range and distribution, and on request the condition number. */
  analyze(tensor: Tensor, options?: AnalyzeOptions): Promise<Analysis>;
  /** Where the fastest device changes with size, by the present cost model. It opens every allowed device. */
  crossovers(operation?: SuiteName): Promise<Crossover[]>;
  /** Changes the given options and keeps the rest. `undefined` restores an option's default. */
  configure(options: OptionChanges): void;
  /** Runs a synchronous function, and disposes the tensors that it made but did not return. */
  scope<Result>(work: () => Result): Result;
  /** Frees the devices and threads. Tensors stay readable, and the next use opens the devices again. */
  close(): Promise<void>;
}

export function runtimeFunctions(runtime: Runtime): RuntimeFunctions {
  const { engine } = runtime;
  const tensors = tensorFunctions(engine);
  return {
    ...tensors,
    ...tuningFunctions(engine),
    async analyze(tensor, options = {}) {
      Handle.nodeOf('analyze', tensor, engine);
      checkOptionTypes('analyze', options, { conditionNumber: 'boolean' });
      return (await import('./analysis.ts')).analyze(tensors, tensor, options);
    },
    async crossovers(operation) {
      const [{ suiteNames }, { findCrossovers }] = await Promise.all([
        import('../graph/suite.ts'),
        import('../dispatch/crossovers.ts'),
      ]);
      const names = suiteNames('crossovers', operation);

      return paced(findCrossovers(names, await engine.openAll()));
    },
    configure: (options) => runtime.configure(options),
    scope,
    close: () => engine.close(),
  };
}
