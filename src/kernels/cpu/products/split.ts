/**
 * Shares a deep product with few outputs among threads. The depth is cut into parts, which become one more batch axis;
 * a last launch adds their sums in order and applies the epilogue.
 */
import { contiguous } from '../../../core/layout.ts';
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import { type Bound, type BufferSlot, launchOf, size, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { coordinatesOf } from '../cursor.ts';
import { type EpilogueSpec, epilogueSpec, Outlet } from './epilogue.ts';
import { arithmeticOf, columnStride, type Operand, type Product, rowStride, transposed } from './product.ts';
import { evenPart, forEachItem, type Items, MAX_TASK_CYCLES, shareItems, threadsFor } from './tasks.ts';
import type { Workspace } from './workspace.ts';

const RUN_CYCLES = 20;

interface GatherSpec {
  readonly items: Items;
  /** [...batch, rows, runs of a row] */
  readonly grid: readonly ValueSlot[];
  readonly run: ValueSlot;
  readonly n: ValueSlot;
  readonly partials: BufferSlot;
  readonly partLength: ValueSlot;
  readonly allLength: ValueSlot;
  readonly epilogue: EpilogueSpec;
}

function addParts(builder: Builder, spec: Bound<GatherSpec>): void {
  const { grid, partials, partLength } = spec;
  const axis = grid.length - 1;
  forEachItem(builder, spec.items, builder.builtin('groupX'), (item) => {
    const place = coordinatesOf(builder, item, grid);
    const left = place[axis].mul(spec.run);
    const start = item.div(grid[axis]).mul(spec.n).add(left);
    const outlet = Outlet.at(spec.epilogue, [...place.slice(0, axis), left]);
    outlet.writeEach(axis, spec.n.sub(left).min(spec.run), (first, { lanes }) => {
      const index = start.add(first);
      const total = builder.variable(builder.load(partials, index, { lanes }));
      builder.loop(partLength, spec.allLength, partLength, (part) => {
        total.set(total.add(builder.load(partials, index.add(part), { lanes })));
      });
      return total;
    });
  });
}

/** `multiply` writes the launches of one part, which has the sizes of `product` but for its batch and depth. */
export function splitLaunches(
  product: Product,
  depth: number,
  multiply: (part: Product) => Launch[],
  workspace: Workspace,
  target: CpuTarget,
): Launch[] {
  const { type, lanes } = arithmeticOf(product.dtype, target);
  // Sums are laid out as the output is, so that they can be added along its contiguous axis.
  const isTurned = product.n === 1 || (columnStride(product.output) !== 1 && product.m > 1);
  const upright = isTurned ? transposed(product) : product;
  const { batch, m, n, k, a, b } = upright;
  const partLength = sizeOf(batch) * m * n;
  const parts = ceilDivide(k, depth);
  const memory = workspace.scratch(type, parts * partLength + lanes);

  const multiplyParts = (first: number, count: number, steps: number): Launch[] => {
    const cut = (operand: Operand, stride: number): Operand => ({
      input: operand.input,
      reused: false,
      strides: [depth * stride, ...operand.strides],
      offset: operand.offset + first * depth * stride,
    });
    const { strides } = contiguous([count, ...batch, m, n]);
    const output = {
      strides,
      offset: first * partLength,
      memory,
      epilogue: [{ kind: 'anchor', dtype: type } as const],
    };
    const part = {
      ...upright,
      batch: [count, ...batch],
      k: steps,
      a: cut(a, columnStride(a)),
      b: cut(b, rowStride(b)),
      output,
    };
    return count * steps === 0 ? [] : workspace.borrowing(() => multiply(isTurned ? transposed(part) : part));
  };
  const whole = Math.floor(k / depth);

  const threads = threadsFor((parts * partLength) / lanes, target);
  const run = evenPart(n, Math.min(1024, MAX_TASK_CYCLES / parts), lanes);
  const grid = [...batch, m, ceilDivide(n, run)];
  const { items, tasks } = shareItems(sizeOf(grid), RUN_CYCLES + (parts * run) / lanes, threads);
  const spec: GatherSpec = {
    items,
    grid: grid.map(size),
    run: size(run),
    n: size(n),
    partials: memory,
    partLength: size(partLength),
    allLength: size(parts * partLength),
    epilogue: epilogueSpec(upright.output, target),
  };
  const gather = launchOf(addParts, spec, { name: 'add_parts', dialect: target, groups: [tasks], threads });
  return [...multiplyParts(0, whole, depth), ...multiplyParts(whole, 1, k % depth), gather];
}
