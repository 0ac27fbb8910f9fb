import { loadOnnx } from '../../src/node.ts';
import { ModelWriter } from './writer.ts';

/** Loads a model whose inputs are named and typed as `inputs`, and whose outputs are what `build` returns. */
export async function modelOf(inputs, build, opset = 18) {
  const writer = new ModelWriter(opset);
  for (const [name, { dtype }] of Object.entries(inputs)) writer.input(name, dtype);
  for (const [index, value] of [build(writer)].flat().entries()) writer.output(`y${index}`, value);
  return loadOnnx(writer.bytes());
}

/** Every output as nested arrays. */
export async function runAll(inputs, build, opset?) {
  const outputs = await (await modelOf(inputs, build, opset)).run(inputs);
  return Promise.all(Object.values(outputs).map((output) => output.toArray()));
}

export async function run(inputs, build, opset?) {
  return (await runAll(inputs, build, opset))[0];
}
