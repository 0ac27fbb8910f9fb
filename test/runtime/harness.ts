import { afterEach } from 'vitest';
import { nodePlatform } from '../../src/node-platform.ts';
import { runtimeFunctions } from '../../src/runtime/api.ts';
import { Runtime } from '../../src/runtime/runtime.ts';

const open = [];
afterEach(async () => {
  for (const api of open.splice(0)) await api.close();
});

/** A runtime that closes after the test, with its engine in view. */
export function start(options = {}, backends = nodePlatform.backends) {
  const runtime = new Runtime({ ...nodePlatform, backends }, {}, { tuning: 'off', ...options });
  const api = runtimeFunctions(runtime);
  open.push(api);
  return { ...api, engine: runtime.engine, events: runtime.events };
}

const METHODS = ['candidates', 'compile', 'allocate', 'free', 'write', 'read', 'launch', 'finish', 'close'];

/** Opens a real kind of device, with some of its methods replaced. `replace` gets the real device. */
export function altered(kind: string, replace) {
  return async (options) => {
    const [inner] = await nodePlatform.backends[kind](options);
    const methods = Object.fromEntries(METHODS.map((name) => [name, inner[name].bind(inner)]));
    return [{ info: inner.info, ...methods, ...replace(methods) }];
  };
}
