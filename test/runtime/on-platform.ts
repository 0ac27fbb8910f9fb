import { runtimeFunctions } from '../../src/runtime/api.ts';
import { Runtime } from '../../src/runtime/runtime.ts';

export const createRuntimeOn = (platform, options = {}) => runtimeFunctions(new Runtime(platform, {}, options));
