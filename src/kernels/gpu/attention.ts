/** Tiles for the attention kernel, in the order of a simple model of their time. */
import { BYTES } from '../../core/dtype.ts';
import type { Layout } from '../../core/layout.ts';
import { ceilDivide, sizeOf } from '../../core/shape.ts';
import type { AttentionStep, View } from '../../graph/step.ts';
import { type BufferSlot, inputBuffer, outputBuffer, size } from '../launch.ts';
import { peakWeight } from '../online-softmax.ts';
import type { Launch, Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import {
  type AttentionSpec,
  type AttentionTile,
  attentionKernel,
  LANES,
  PAIR,
  pitchOf,
  shareOf,
} from './attention-kernel.ts';
import { epilogueSpec } from './epilogue.ts';
import { alignmentOf, type Footprint, gpuLaunch, occupancyOf, residentGroups } from './grid.ts';
import { Domain, type SiteSpec } from './site.ts';
import { teamSharedBytes } from './team.ts';

/** [teams, members, rows, columns] */
const TILES: readonly (readonly number[])[] = [
  [16, 8, 8, 8],
  [16, 8, 8, 4],
  [16, 8, 4, 8],
  [16, 8, 4, 4],
  [32, 8, 4, 8],
  [32, 8, 4, 4],
  [16, 16, 8, 4],
  [8, 16, 8, 4],
  [16, 16, 4, 4],
  [8, 16, 4, 4],
  [8, 8, 4, 4],
  [32, 4, 4, 8],
  [16, 4, 4, 4],
  [16, 8, 2, 4],
  [16, 16, 2, 4],
  [8, 16, 2, 4],
  [8, 32, 2, 4],
  [16, 16, 1, 4],
  [16, 4, 1, 4],
  [8, 4, 1, 4],
  [8, 2, 1, 4],
];

/** The model's figures, in cycles of one compute unit. Only their ratios matter. */
const MODEL = {
  lanesPerCycle: 128,
  sharedPerCycle: 64,
  /** Instructions for the formula and the softmax, per score, and for the exchange and fading, per row. */
  perScore: 24,
  perRow: 30,
  perElementMoved: 2,
  perTurn: 600,
  perGroup: 1500,
  saturatingThreads: 384,
};
const BASE_REGISTERS = 40;
const MAX_REGISTERS = 255;
/** Tiles that the model puts this many times behind its best are not worth compiling. */
const MAX_SLOWDOWN = 3;

function footprintOf({ depth, width }: AttentionStep, tile: AttentionTile, target: GpuTarget): Footprint {
  const { teams, members, rows, columns } = tile;
  const workgroupSize = teams * members;
  const [queries, keys] = [teams * rows, members * columns];
  const { lanes, vectors } = shareOf(width, members);
  const floats =
    (queries + keys) * pitchOf(depth) + keys * pitchOf(members * lanes * vectors) + queries * pitchOf(keys);
  const exchange = teamSharedBytes(target, workgroupSize, { size: members, spacing: PAIR }, rows, BYTES.f32);
  const fetched = ceilDivide(keys * Math.max(depth, width), workgroupSize);
  return {
    workgroupSize,
    registers: BASE_REGISTERS + rows * (columns + lanes * vectors + 3) + LANES * columns + fetched,
    sharedBytes: floats * BYTES.f32 + exchange,
  };
}

function groupsOf({ batch, queries }: AttentionStep, { teams, rows }: AttentionTile): number {
  return sizeOf(batch) * ceilDivide(queries, teams * rows);
}

function cyclesOf(step: AttentionStep, tile: AttentionTile, resident: number, units: number): number {
  const { teams, members, rows, columns } = tile;
  const { depth, width } = step;
  const threads = teams * members;
  const keys = members * columns;
  const { lanes, vectors } = shareOf(width, members);
  const reads = depth * (rows + columns) + keys * (rows + lanes * vectors);
  const moved = (keys * (depth + width)) / threads;
  const arithmetic = rows * (columns * (depth + MODEL.perScore) + keys * lanes * vectors + MODEL.perRow);
  const issue = (threads * (arithmetic + reads / LANES + moved * MODEL.perElementMoved)) / MODEL.lanesPerCycle;
  const shared = (threads * (reads + 2 * (moved + rows * columns))) / MODEL.sharedPerCycle;
  const wave = (groups: number): number => {
    const starved = Math.max(1, MODEL.saturatingThreads / (groups * threads)) ** 0.5;
    const perTurn = MODEL.perTurn + groups * Math.max(issue, shared) * starved;
    return groups === 0 ? 0 : ceilDivide(step.keys, keys) * perTurn + MODEL.perGroup;
  };
  const perUnit = ceilDivide(groupsOf(step, tile), units);
  return Math.floor(perUnit / resident) * wave(resident) + wave(perUnit % resident);
}

function attentionLaunch(step: AttentionStep, tile: AttentionTile, resident: number, target: GpuTarget): Launch {
  const { batch, queries, keys, depth, width } = step;
  const site = (layout: Layout, memory: BufferSlot, lines: number, length: number): SiteSpec =>
    new Domain([batch, [lines], [length]]).site(layout, memory, { along: 2, lanes: alignmentOf(LANES, [length]) });
  const operand = (view: View, lines: number, length: number): SiteSpec =>
    site(view, inputBuffer(view.input, 'f32'), lines, length);
  const scoreLanes = alignmentOf(LANES, [keys]);
  const { terms, leaves } = epilogueSpec(step.formula, new Domain([batch, [queries], [keys]]), {
    along: 2,
    lanes: scoreLanes,
  });
  const spec: AttentionSpec = {
    tile,
    q: operand(step.q, queries, depth),
    k: operand(step.k, keys, depth),
    v: operand(step.v, keys, width),
    output: site(step.target, outputBuffer('f32'), queries, width),
    scores: { terms, leaves },
    scoreLanes,
    queries: size(queries),
    keys: size(keys),
    depth,
    width,
    ragged: keys % (tile.members * tile.columns) !== 0,
    peakWeight: peakWeight(keys),
  };
  const grid = { name: 'attention', target, workgroupSize: tile.teams * tile.members, groups: groupsOf(step, tile) };
  return gpuLaunch(attentionKernel, spec, { ...grid, residentGroups: resident });
}

export function attentionRecipes(step: AttentionStep, target: GpuTarget): Recipe[] {
  const ranked = TILES.flatMap(([teams, members, rows, columns]) => {
    const tile = { teams, members, rows, columns };
    const footprint = footprintOf(step, tile, target);
    const resident = residentGroups(target, footprint);
    if (resident === 0 || footprint.registers > MAX_REGISTERS) return [];
    const recipe: Recipe = {
      family: 'attention.tiled',
      schedule: tile,
      occupancy: occupancyOf(target, footprint),
      program: () => ({ launches: [attentionLaunch(step, tile, resident, target)], forms: [], scratch: [] }),
    };
    return [{ recipe, cycles: cyclesOf(step, tile, resident, target.computeUnits) }];
  }).sort((a, b) => a.cycles - b.cycles);
  return ranked.filter(({ cycles }) => cycles <= ranked[0].cycles * MAX_SLOWDOWN).map(({ recipe }) => recipe);
}
