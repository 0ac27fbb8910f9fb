/**
 * Classifies handwritten digits with a trained convolutional network.
 *
 *   npx tsx examples/mnist.ts FOLDER
 *
 * FOLDER holds weights.safetensors, images.npy (pixels from 0 to 255), labels.npy and the reference logits.npy.
 */
import { join } from 'node:path';
import { load, loadAll, type Tensor } from 'ridgepoint';

const [folder] = process.argv.slice(2);
if (!folder) {
  console.error('usage: mnist.ts FOLDER');
  process.exit(1);
}

const weights = await loadAll(join(folder, 'weights.safetensors'));
const images = await load(join(folder, 'images.npy'));
const labels = await load(join(folder, 'labels.npy'));
const reference = await load(join(folder, 'logits.npy'));

function convolve(x: Tensor, layer: string): Tensor {
  return x.conv2d(weights[`${layer}.weight`], { bias: weights[`${layer}.bias`], padding: 2 }).relu();
}

function classify(pixels: Tensor): Tensor {
  const first = convolve(pixels.cast('f32').reshape([-1, 1, 28, 28]), 'conv1').maxPool2d(2);
  const second = convolve(first, 'conv2').maxPool2d(3);
  return second.reshape([-1, 256]).matmul(weights['dense.weight']).add(weights['dense.bias']);
}

const start = performance.now();
const logits = classify(images);
await logits.ready();
const elapsedMs = performance.now() - start;

const right = await logits.argmax(1).eq(labels).sum().item();
const error = await logits.sub(reference).abs().max().div(reference.abs().max()).item();
console.log(`${right} of ${labels.shape[0]} right, in ${elapsedMs.toFixed(0)} ms`);
console.log(`worst error: ${error.toExponential(1)} of the largest reference logit`);
console.log(String(await logits.explain()));
