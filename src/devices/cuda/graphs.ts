/**
 * Replays sequences of routines that keep coming back as CUDA graphs, which cost one launch and leave smaller gaps
 * between kernels. Sequences are known by their routines alone: runs whose buffers or scalars differ are patched.
 */
import type { Context } from './context.ts';
import type { CudaRoutine, Run } from './routine.ts';

/** Building a graph costs about as much as launching its kernels this many times. */
const REPEATS_BEFORE_GRAPH = 3;
/** Shorter sequences start sooner as plain launches. */
const MIN_KERNELS = 4;
/** Sequences remembered. Each keeps its routines' code loaded. */
const MAX_SEQUENCES = 128;

/** A `CUgraphEdgeData` of the programmatic port and type: the next kernel starts early, and does its own waiting. */
const EARLY_START_EDGE = 0x01_00_01n;
const EARLY_START_DRIVER_VERSION = 12_030;

interface Graph {
  readonly source: number;
  readonly executable: number;
  /** For each run, the node of each kernel. */
  readonly nodes: readonly (readonly number[])[];
}

interface Sequence {
  /** As the graph last ran them. */
  runs: readonly Run[];
  repeats: number;
  graph?: Graph;
}

export class GraphCache {
  readonly #context: Context;
  readonly #discard: (handle: number) => void;
  readonly #ids = new WeakMap<CudaRoutine, number>();
  /** By a hash of their routines, least recently used first. */
  readonly #sequences = new Map<number, Sequence>();
  #nextId = 1;

  /** `discard` destroys an object once the work queued so far is done. */
  constructor(context: Context, discard: (handle: number) => void) {
    this.#context = context;
    this.#discard = discard;
  }

  /** Queues `runs` as a graph if it can, and says whether it did. */
  replay(runs: readonly Run[]): boolean {
    if (runs.length < 2 || runs.reduce((count, run) => count + run.routine.kernels.length, 0) < MIN_KERNELS)
      return false;
    const sequence = this.#recall(runs);
    if (++sequence.repeats < REPEATS_BEFORE_GRAPH) return false;
    if (sequence.graph) this.#patch(sequence.graph, sequence.runs, runs);
    else sequence.graph = this.#build(runs);
    sequence.runs = runs;
    const context = this.#context;
    context.check(context.api.cuGraphLaunch(sequence.graph.executable, context.stream), 'cuGraphLaunch');
    return true;
  }

  #recall(runs: readonly Run[]): Sequence {
    let hash = 0;
    for (const { routine } of runs) {
      if (!this.#ids.has(routine)) this.#ids.set(routine, this.#nextId++);
      hash = (Math.imul(hash, 0x01000193) + (this.#ids.get(routine) ?? 0)) | 0;
    }
    const known = this.#sequences.get(hash);
    const isSame =
      known?.runs.length === runs.length && known.runs.every((run, at) => run.routine === runs[at].routine);
    const sequence = isSame ? known : { runs, repeats: 0 };
    if (isSame) this.#sequences.delete(hash);
    else this.#forget(hash);
    this.#sequences.set(hash, sequence);
    if (this.#sequences.size > MAX_SEQUENCES) this.#forget(this.#sequences.keys().next().value ?? hash);
    return sequence;
  }

  #forget(hash: number): void {
    const graph = this.#sequences.get(hash)?.graph;
    this.#sequences.delete(hash);
    if (graph) for (const handle of [graph.executable, graph.source]) this.#discard(handle);
  }

  #build(runs: readonly Run[]): Graph {
    const context = this.#context;
    const source = context.create('cuGraphCreate', 'cuGraphDestroy', 0);
    const nodes = runs.map(({ routine, addresses, scalars }) =>
      routine.kernels.map((kernel) => {
        kernel.bind(addresses, scalars);
        return context.query('cuGraphAddKernelNode', source, null, 0, kernel.node);
      }),
    );
    const chain = BigUint64Array.from(nodes.flat(), BigInt);
    const edges = [source, chain, chain.subarray(1)];
    const count = chain.length - 1;
    if (context.card.architecture === 'sm_90a' && context.driver.version >= EARLY_START_DRIVER_VERSION) {
      const kinds = new BigUint64Array(count).fill(EARLY_START_EDGE);
      context.check(context.api.cuGraphAddDependencies_v2(...edges, kinds, count), 'cuGraphAddDependencies_v2');
    } else context.check(context.api.cuGraphAddDependencies(...edges, count), 'cuGraphAddDependencies');
    return {
      source,
      nodes,
      executable: context.create('cuGraphInstantiateWithFlags', 'cuGraphExecDestroy', source, 0),
    };
  }

  #patch({ executable, nodes }: Graph, before: readonly Run[], runs: readonly Run[]): void {
    const context = this.#context;
    runs.forEach(({ routine, addresses, scalars }, at) => {
      if (areSame(addresses, before[at].addresses) && areSame(scalars, before[at].scalars)) return;
      routine.kernels.forEach((kernel, position) => {
        kernel.bind(addresses, scalars);
        const status = context.api.cuGraphExecKernelNodeSetParams(executable, nodes[at][position], kernel.node);
        context.check(status, 'cuGraphExecKernelNodeSetParams');
      });
    });
  }
}

function areSame(a: readonly number[], b: readonly number[]): boolean {
  return a.every((value, position) => Object.is(value, b[position]));
}
