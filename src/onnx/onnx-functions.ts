import { type FileAccess, type FileSource, withFile } from '../files/access.ts';
import type { Runtime } from '../runtime/runtime.ts';
import type { Model } from './model.ts';

export interface OnnxFunctions {
  /** Reads an ONNX model. One that cannot be run is refused here, with all that it needs listed. */
  loadOnnx(source: FileSource): Promise<Model>;
}

export function onnxFunctions(runtime: Runtime, access: FileAccess): OnnxFunctions {
  return {
    async loadOnnx(source: FileSource): Promise<Model> {
      const { loadModel } = await import('./load.ts');
      return withFile('loadOnnx', access, source, (file) => loadModel(file, runtime));
    },
  };
}
