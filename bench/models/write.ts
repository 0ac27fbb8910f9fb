/** write.ts FOLDER NETWORK [BATCH...] writes the ONNX file and, given batches, the weights and inputs for PyTorch. */
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { save, tensor } from '../../dist/node.js';
import { type Input, NETWORKS } from './networks.ts';

const [folder, network, ...batches] = process.argv.slice(2);

function saveArrays(name: string, arrays: [string, Input][]): Promise<void> {
  const tensors = arrays.map(([key, { values, shape }]) => [key, tensor(values, shape)]);
  return save(join(folder, `${name}.npz`), Object.fromEntries(tensors));
}

const { write, inputs } = NETWORKS[network];
const model = write();
await writeFile(join(folder, `${network}.onnx`), model.bytes());
if (batches.length > 0) {
  await saveArrays(
    network,
    [...model.weights].map(([name, { shape, data }]) => [name, { shape, values: data } as Input]),
  );
}
for (const batch of batches) await saveArrays(`${network}-${batch}`, Object.entries(inputs(Number(batch))));
