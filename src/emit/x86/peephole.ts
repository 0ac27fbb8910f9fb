/** Drops what the lowering made and nothing used, and folds loads into the one instruction that reads them. */
import { type Encoding, memoryBytes } from './encodings.ts';
import { type Address, isAddress, type Node, type Operation, sourcesOf, Virtual } from './machine.ts';

/** Also counts reads, and tells each value which variable it is heading for. */
export function dropDeadCode(nodes: Node[], flagsReadAfter = false): void {
  let flagsRead = flagsReadAfter;
  let kept = nodes.length;
  for (let position = nodes.length - 1; position >= 0; position--) {
    const node = nodes[position];
    if (node.kind === 'loop') {
      dropDeadCode(node.body, true);
      flagsRead = node.skipIf !== undefined;
    } else if (node.kind === 'branch') {
      dropDeadCode(node.otherwise);
      dropDeadCode(node.taken);
      flagsRead = true;
    } else if (node.kind === 'operation') {
      const { result, encoding } = node;
      if (result ? !result.mutable && result.readCount === 0 : encoding?.role === 'flags' && !flagsRead) continue;
      flagsRead = encoding?.role === 'conditional';
      for (const source of node.sources) source.readCount++;
      const overwritten = encoding ? node[encoding.writes] : node.rm;
      if (result && overwritten instanceof Virtual) overwritten.hint ??= result.mutable ? result : result.hint;
    }
    nodes[--kept] = node;
  }
  nodes.splice(0, kept);
}

export function foldLoads(nodes: Node[], broadcasts: boolean): void {
  for (const node of nodes) {
    if (node.kind === 'loop') {
      foldLoads(node.body, broadcasts);
    } else if (node.kind === 'branch') {
      foldLoads(node.taken, broadcasts);
      foldLoads(node.otherwise, broadcasts);
    } else if (node.kind === 'operation' && node.encoding && node.rm instanceof Virtual) {
      const { encoding, rm, vvvv } = node;
      if (encoding.registerOnly || encoding.writes === 'rm') continue;
      const direct = takeLoad(rm, node, encoding, broadcasts);
      const swapped = !direct && encoding.commutes && vvvv ? takeLoad(vvvv, node, encoding, broadcasts) : undefined;
      if (swapped) node.vvvv = rm;
      node.rm = direct ?? swapped ?? rm;
      if (node.rm !== rm) node.sources = sourcesOf(node);
    }
  }
  let kept = 0;
  for (const node of nodes) {
    if (node.kind !== 'operation' || !node.result || node.result.mutable || node.result.readCount) nodes[kept++] = node;
  }
  nodes.length = kept;
}

/** The memory operand that `user` can take in place of `value`, whose load is then left unread. */
function takeLoad(value: Virtual, user: Operation, encoding: Encoding, broadcasts: boolean): Address | undefined {
  const load = value.origin;
  if (!load?.encoding || value.readCount > 1 || load.epoch !== user.epoch || load.mask || !isAddress(load.rm)) return;
  const loadedBytes = memoryBytes(load.encoding, load.size);
  const broadcast = load.encoding.role === 'splat';
  const fits = broadcast
    ? broadcasts && encoding.scheme !== 'vex' && encoding.broadcastBytes === loadedBytes
    : load.encoding.role === 'load' && memoryBytes(encoding, user.size) <= loadedBytes;
  if (!fits) return;
  value.readCount = 0;
  return broadcast ? { ...load.rm, broadcast } : load.rm;
}
