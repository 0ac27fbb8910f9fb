import type { OpenFile } from '../files/access.ts';
import { readModel } from '../formats/onnx/model.ts';
import type { Runtime } from '../runtime/runtime.ts';
import { graphOf } from './graph.ts';
import { libraryOf } from './library.ts';
import { Model } from './model.ts';
import { Program } from './program.ts';
import { rewrite } from './rewrite.ts';
import { loadWeights, tensorsIn, WeightReader } from './weights.ts';

export async function loadModel(file: OpenFile, runtime: Runtime): Promise<Model> {
  const library = libraryOf(runtime);
  const checked = await graphOf(await readModel(file));
  const reader = new WeightReader(file, runtime);
  try {
    const graph = await rewrite(await reader.withSmallConstants(checked));
    const program = await Program.of(graph, library);
    const weights = await loadWeights(graph, program, reader, library);
    for (const { operator, inputs } of program.instructions) {
      if (!operator.isProduct) continue;
      for (const weight of tensorsIn(inputs.slice(0, 2).map((slot) => weights[slot]))) runtime.expectReuse(weight);
    }
    return new Model(graph, program, weights, library);
  } finally {
    await reader.close();
  }
}
