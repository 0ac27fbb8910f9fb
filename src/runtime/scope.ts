import { ArgumentError } from '../core/errors.ts';

interface Member {
  dispose(): void;
}

/** The tensors made in the innermost scope that is running. */
let current: Member[] | undefined;

export function enlist(tensor: Member): void {
  current?.push(tensor);
}

/** Runs `work` outside every scope, for tensors that the library itself holds. */
export function unscoped<Result>(work: () => Result): Result {
  const outer = current;
  current = undefined;
  try {
    return work();
  } finally {
    current = outer;
  }
}

/** Everything that `value` is or holds, through arrays, maps, sets and objects' own properties. */
function reachableFrom(value: unknown): Set<unknown> {
  const found = new Set([value]);
  for (const item of found) {
    if (typeof item !== 'object' || item === null || ArrayBuffer.isView(item)) continue;
    for (const inner of item instanceof Map || item instanceof Set ? item.values() : Object.values(item))
      found.add(inner);
  }
  return found;
}

/** Runs `work`, and disposes the tensors that it made, but for those that it returns. */
export function scope<Result>(work: () => Result): Result {
  if (typeof work !== 'function') throw new ArgumentError('scope: expected a function');
  const outer = current;
  const made: Member[] = [];
  let result: Result | undefined;
  current = made;
  try {
    result = work();
  } finally {
    current = outer;
    const kept = reachableFrom(result);
    for (const tensor of made) {
      if (kept.has(tensor) || result instanceof Promise) enlist(tensor);
      else tensor.dispose();
    }
  }
  if (result instanceof Promise)
    throw new ArgumentError('scope: the function must be synchronous; return the tensor and await it outside');
  return result as Result;
}
