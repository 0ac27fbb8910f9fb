import { ModelError } from '../core/errors.ts';
import { forEachPaced, ITEMS_PER_PACE, pace } from '../core/pacing.ts';
import { quote } from '../formats/bytes.ts';

interface Linked {
  readonly inputs: readonly string[];
  readonly outputs: readonly string[];
}

export async function producersOf<T extends Linked>(nodes: readonly T[]): Promise<Map<string, T>> {
  const producers = new Map<string, T>();
  await forEachPaced(nodes, (node) => {
    for (const name of node.outputs) {
      if (producers.has(name)) throw new ModelError(`${quote(name)} is defined twice`);
      if (name) producers.set(name, node);
    }
  });
  return producers;
}

/** The nodes that `outputs` need, each after those that it reads. It keeps its own stack, as graphs may be very deep. */
export async function neededNodes<T extends Linked>(nodes: readonly T[], outputs: readonly string[]): Promise<T[]> {
  const producers = await producersOf(nodes);
  const isDone = new Map<T, boolean>();
  const ordered: T[] = [];
  const stack: { node?: T; inputs: readonly string[]; next: number }[] = [{ inputs: outputs, next: 0 }];
  for (let visits = 1; stack.length > 0; visits++) {
    if (visits % ITEMS_PER_PACE === 0) await pace();
    const top = stack[stack.length - 1];
    if (top.next === top.inputs.length) {
      stack.pop();
      if (top.node) isDone.set(top.node, true);
      if (top.node) ordered.push(top.node);
      continue;
    }
    const name = top.inputs[top.next++];
    const node = producers.get(name);
    if (!node || isDone.get(node)) continue;
    if (isDone.has(node)) throw new ModelError(`${quote(name)} depends on itself`);
    isDone.set(node, false);
    stack.push({ node, inputs: node.inputs, next: 0 });
  }
  return ordered;
}

/** How many times each value is read, by nodes or as an output of the model. */
export async function countUses(nodes: readonly Linked[], outputs: readonly string[]): Promise<Map<string, number>> {
  const uses = new Map<string, number>();
  await forEachPaced([outputs, ...nodes.map((node) => node.inputs)], (names) => {
    for (const name of names) uses.set(name, (uses.get(name) ?? 0) + 1);
  });
  return uses;
}
