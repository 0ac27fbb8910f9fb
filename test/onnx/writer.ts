/** Writes ONNX files, for tests and benchmarks. */
import type { Weight } from '../../src/formats/onnx/writer.ts';

export * from '../../src/formats/onnx/writer.ts';

export const f32 = (values: number | number[], shape = Array.isArray(values) ? [values.length] : []): Weight => ({
  type: 'f32',
  shape,
  data: Float32Array.from([values].flat()),
});
