/** Register tiles, chunks and tasks for the attention kernel. Estimates are in cycles of one core. */
import { BYTES } from '../../../core/dtype.ts';
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { AttentionStep } from '../../../graph/step.ts';
import { ELEMENTWISE } from '../../../ops/elementwise.ts';
import { REGISTER_TYPE } from '../../../ops/storage.ts';
import { formulaSpec, launchOf, outputBuffer, size } from '../../launch.ts';
import { peakWeight } from '../../online-softmax.ts';
import type { Program, Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { pitchFor, privateScratch } from '../products/block.ts';
import { epilogueCost, epilogueSpec } from '../products/epilogue.ts';
import type { Tile } from '../products/microkernel.ts';
import { arithmeticOf, operandSpec, type SumType } from '../products/product.ts';
import { chooseBlock, evenPart, MAX_TASK_CYCLES, shareItems, threadsFor } from '../products/tasks.ts';
import { multiplyCycles, stepCycles, TILE_BIAS, tileName, tilesFor, widthOf } from '../products/tiles.ts';
import { ranked, Workspace } from '../products/workspace.ts';
import { lanesWithin } from '../tasks.ts';
import { type AttentionSpec, attentionKernel, type Room, STATE_ROWS } from './kernel.ts';

/** Most keys in a chunk, the usual best first. Longer chunks fade and reload the sums less, but leave the first cache. */
const CHUNKS = [132, 72, 264];
/** More queries in an item share each copy of the keys, but their sums have to stay in the second-level cache. */
const MAX_ITEM_QUERIES = 256;
const COPY_CYCLES_PER_VECTOR = 4;
/** Starting a tile and storing its sums, as a number of steps. */
const TILE_STEPS = 3;

/** Of one panel against every key. */
function panelCycles({ keys, depth, width, formula }: AttentionStep, tile: Tile, target: CpuTarget): number {
  const perMultiply = multiplyCycles(arithmeticOf('f32', target), target);
  const step = (rows: number): number => stepCycles(tile, rows, widthOf(tile), perMultiply);
  const softmax = keys * tile.vectors * (epilogueCost(formula) + ELEMENTWISE.exp.cost) * perMultiply;
  return (depth + TILE_STEPS) * step(keys) + softmax + (keys + TILE_STEPS) * step(width);
}

/** The products' tiles, narrowed to the queries that there are. */
function tilesOf({ queries }: AttentionStep, target: CpuTarget): Tile[] {
  const tiles = tilesFor(Infinity, arithmeticOf('f32', target), target).map(({ rows, vectors, lanes: widest }) => {
    const lanes = lanesWithin(queries, widest);
    return { rows, lanes, vectors: Math.min(vectors, Math.floor(queries / lanes)) };
  });
  return [...new Map(tiles.map((tile) => [tileName(tile), tile])).values()];
}

function programOf(step: AttentionStep, tile: Tile, mostKeys: number, target: CpuTarget): Program {
  const { batch, queries, keys, depth, width, formula } = step;
  const span = widthOf(tile);
  const chunk = evenPart(keys, mostKeys, tile.rows);
  const perPanel = panelCycles(step, tile, target);
  const copying = (keys * (depth + width) * COPY_CYCLES_PER_VECTOR) / tile.lanes;
  const [keyPitch, valuePitch] = [pitchFor(depth), pitchFor(width)];
  const mostFloats = MAX_ITEM_QUERIES * (depth + width) + chunk * (keyPitch + valuePitch + span);
  const threads = threadsFor(sizeOf(batch) * ceilDivide(queries, span) * perPanel, target, mostFloats * BYTES.f32);
  const block = chooseBlock({
    copies: sizeOf(batch),
    rows: { length: queries, unit: span, most: MAX_ITEM_QUERIES },
    columns: { length: 1, unit: 1, most: 1 },
    threads,
    mostCycles: MAX_TASK_CYCLES,
    cycles: (rows) => ceilDivide(rows, span) * perPanel + copying,
  });
  const blocks = ceilDivide(queries, block.rows);
  const { items, tasks } = shareItems(sizeOf(batch) * blocks, block.cycles, threads);

  const workspace = new Workspace(step.inputs.length);
  const room = (rows: number, pitch: number, type: SumType = 'f32'): Room => ({
    ...privateScratch(workspace, type, rows * pitch, threads),
    pitch,
  });
  const [down, across] = step.target.strides.slice(-2);
  const turnedTarget = { ...step.target, strides: [...step.target.strides.slice(0, -2), across, down] };
  const spec: AttentionSpec = {
    items,
    grid: [...batch, blocks].map(size),
    itemQueries: size(block.rows),
    queries: size(queries),
    keys: size(keys),
    chunk: size(chunk),
    depth: size(depth),
    width: size(width),
    tile,
    edges: { keys: keys % tile.rows, width: width % tile.rows },
    q: operandSpec(step.q, 'f32'),
    k: operandSpec(step.k, 'f32'),
    v: operandSpec(step.v, 'f32'),
    formula: formulaSpec(formula),
    turned: formula.flatMap((term, at) => {
      const turns = term.kind === 'load' && term.strides.at(-1) === 1 && Math.abs(term.strides[batch.length]) > 1;
      return turns ? [{ term: at, room: room(chunk, span, REGISTER_TYPE[term.dtype]) }] : [];
    }),
    output: epilogueSpec(
      { ...turnedTarget, memory: outputBuffer('f32'), epilogue: [{ kind: 'anchor', dtype: 'f32' }] },
      target,
    ),
    peakWeight: peakWeight(keys),
    rooms: {
      panels: room((block.rows / span) * (depth + width + STATE_ROWS), span),
      keys: room(chunk, keyPitch),
      values: room(chunk, valuePitch),
      scores: room(chunk, span),
      results: room(span, roundUp(width, tile.lanes)),
    },
  };
  const options = { name: 'attention', dialect: target, groups: [tasks], threads };
  return workspace.program([launchOf(attentionKernel, spec, options)]);
}

export function attentionRecipes(step: AttentionStep, target: CpuTarget): Recipe[] {
  const tiles = tilesOf(step, target).map((tile, rank) => ({
    tile,
    cycles: ceilDivide(step.queries, widthOf(tile)) * panelCycles(step, tile, target) * (1 + rank * TILE_BIAS),
  }));
  const chunks = CHUNKS.filter((chunk) => chunk === CHUNKS[0] || Math.min(chunk, CHUNKS[0]) < step.keys);
  return chunks.flatMap((chunk) =>
    ranked(tiles).map(({ tile }) => ({
      family: 'attention.panels',
      schedule: { tile: tileName(tile), chunk },
      program: () => programOf(step, tile, chunk, target),
    })),
  );
}
