/** Fails if a layer of src/ imports from a layer below it in this list. */
import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join, normalize, sep } from 'node:path';

/** `.` is the entry points, directly in src/. */
const LAYERS =
  'core ir ops graph kernels emit formats devices sensors memory tune dispatch runtime monitor files onnx worker . cli'.split(
    ' ',
  );

const layerOf = (file: string): string => (file.includes(sep) ? file.split(sep)[0] : '.');

const faults: string[] = [];
for (const file of readdirSync('src', { recursive: true, encoding: 'utf8' }).filter((name) => name.endsWith('.ts'))) {
  const own = LAYERS.indexOf(layerOf(file));
  if (own < 0) faults.push(`src/${file} is in no known layer`);
  for (const [, specifier] of readFileSync(join('src', file), 'utf8').matchAll(/(?:from |import\(?\s*)'(\.[^']+)'/g)) {
    const target = normalize(join(dirname(file), specifier));
    if (target.startsWith('..') || LAYERS.indexOf(layerOf(target)) > own)
      faults.push(`src/${file} imports ${specifier}`);
  }
}
for (const fault of faults) console.error(fault);
process.exitCode = faults.length > 0 ? 1 : 0;
