/** The ways to run a convolution, ranked by estimates that leave out the thread count. */
import { sizeOf } from '../../../core/shape.ts';
import type { ConvStep } from '../../../graph/step.ts';
import type { CpuTarget } from '../../target.ts';
import { directLaunch } from './direct.ts';
import { type DirectSchedule, planDirect } from './direct-plan.ts';
import { withFallback } from './guard.ts';
import { matmulMethods } from './matmul.ts';
import { arithmeticOf, type Product } from './product.ts';
import { TILE_BIAS, tileName, tilesFor } from './tiles.ts';
import { isPointwise, unfoldCycles, unfoldedLaunches, unfoldedProduct } from './unfold.ts';
import { suitsWinograd, type WinogradSchedule, winogradCycles, winogradLaunches } from './winograd.ts';
import { type Method, ranked } from './workspace.ts';

/** Of a chunk of one filter. Taps read a plane several times, so a shorter chunk keeps it in the first-level cache. */
const CHUNK_BYTES = { usual: 1536, reread: 640 };
const CACHE_SHARE = 0.3;
/** The direct method's vectors straddle cache lines, which its plan does not count. */
const DIRECT_SLOWDOWN = 0.15;
/** Winograd's weights take up to four times the memory, so it has to save this share of the time. */
const WINOGRAD_GAIN = 0.15;
/** The most patches in a block: few while their data can stay in cache, and more once it is the weights that are large. */
const WINOGRAD_PATCHES = { few: 24, many: 56 };
const FEW_CHANNELS = 64;
/** With fewer filters in a group, unfolding costs about as much as multiplying. */
const MIN_UNFOLDED_FILTERS = 16;
/** How many of the product's own methods are tried on an unfolded image. */
const UNFOLDED_METHODS = 5;

/** A method that can list its neighbours in the search space. */
interface Tunable extends Method {
  variations(): Method[];
}

function directMethod(
  step: ConvStep,
  schedule: DirectSchedule,
  rank: number,
  target: CpuTarget,
): Tunable & { readonly direct: DirectSchedule } {
  const { cycles } = planDirect(step, schedule, { ...target, threads: 1 });
  return {
    family: step.imageShape[1] === step.groups && step.groups > 1 ? 'conv.depthwise' : 'conv.direct',
    schedule: { ...schedule, tile: tileName(schedule.tile) },
    direct: schedule,
    cycles: cycles * (1 + DIRECT_SLOWDOWN + rank * TILE_BIAS),
    launches: (workspace) => [directLaunch(step, schedule, workspace, target)],
    variations: () =>
      [
        ...[0.1, 0.6].map((cacheShare) => ({ ...schedule, cacheShare })),
        ...[0.5, 2].map((scale) => ({ ...schedule, depth: schedule.depth * scale })),
      ].map((varied) => directMethod(step, varied, rank, target)),
  };
}

function directSchedules(step: ConvStep, target: CpuTarget): DirectSchedule[] {
  const arithmetic = arithmeticOf(step.inputs[step.image].dtype, target);
  const isCached = sizeOf(step.imageShape.slice(1)) * arithmetic.bytes <= target.cacheBytes[0] / 2;
  const depth =
    (sizeOf(step.window.size) === 1 || isCached ? CHUNK_BYTES.usual : CHUNK_BYTES.reread) / arithmetic.bytes;
  return tilesFor(step.outputShape[1] / step.groups, arithmetic, target).map((tile) => ({
    tile,
    depth,
    cacheShare: CACHE_SHARE,
  }));
}

function winogradMethod(
  step: ConvStep,
  schedule: WinogradSchedule,
  fallback: DirectSchedule,
  target: CpuTarget,
): Tunable {
  return {
    family: 'conv.winograd',
    schedule: { ...schedule, tile: tileName(schedule.tile) },
    cycles: winogradCycles(step, schedule, target) * (1 + WINOGRAD_GAIN),
    launches: (workspace) =>
      withFallback(
        (flag) => workspace.borrowing(() => winogradLaunches(step, schedule, flag, workspace, target)),
        (guard) => [directLaunch(step, fallback, workspace, target, guard)],
        workspace,
        target,
      ),
    variations: () =>
      [
        ...[0.5, 2].map((scale) => ({ ...schedule, patches: schedule.patches * scale })),
        ...[2, 4].map((panels) => ({ ...schedule, panels })),
      ].map((varied) => winogradMethod(step, varied, fallback, target)),
  };
}

function winogradSchedules(step: ConvStep, target: CpuTarget): WinogradSchedule[] {
  const patches = step.imageShape[1] > FEW_CHANNELS ? WINOGRAD_PATCHES.many : WINOGRAD_PATCHES.few;
  return tilesFor(Infinity, arithmeticOf(step.inputs[step.image].dtype, target), target)
    .flatMap((tile) => ([4, 2] as const).map((patch) => ({ patch, tile, patches, panels: 1 })))
    .filter((schedule) => suitsWinograd(step, schedule, target));
}

function unfoldedMethods(step: ConvStep, product: Product, target: CpuTarget): Tunable[] {
  const unfolding = step.imageShape[0] * step.imageShape[1] * unfoldCycles(step, target);
  const methods: Tunable[] = [];
  for (const { family, schedule, cycles, launches } of matmulMethods(product, target)) {
    methods.push({
      family: 'conv.unfolded',
      schedule: { product: family, ...schedule },
      cycles: cycles + unfolding,
      launches: (workspace) => unfoldedLaunches(step, product, (part) => launches(workspace, part), workspace, target),
      variations: () => [],
    });
    if (methods.length === UNFOLDED_METHODS) break;
  }
  return methods;
}

export function* convMethods(step: ConvStep, target: CpuTarget): Generator<Method> {
  const product = unfoldedProduct(step, target);
  if (product && isPointwise(step)) {
    yield* matmulMethods(product, target);
    return;
  }
  const direct = ranked(
    directSchedules(step, target).map((schedule, rank) => directMethod(step, schedule, rank, target)),
  );
  const winograd = winogradSchedules(step, target).map((schedule) =>
    winogradMethod(step, schedule, direct[0].direct, target),
  );
  const unfolded = product && product.m >= MIN_UNFOLDED_FILTERS ? unfoldedMethods(step, product, target) : [];
  const methods = ranked<Tunable>([...direct, ...winograd, ...unfolded]);
  yield* methods;
  yield* methods[0].variations();
}
