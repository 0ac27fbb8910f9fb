import { spawnSync } from 'node:child_process';
import { describe, expect, it } from 'vitest';
import { ATTRIBUTES } from '../../../src/devices/cuda/card.ts';
import { DRIVER_FUNCTIONS } from '../../../src/devices/cuda/driver.ts';

const preprocessed = spawnSync('gcc', ['-E', '-P', '/usr/local/cuda/include/cuda.h'], { encoding: 'utf8' });
const header = preprocessed.stdout;

/** Pointers, handles and sizes take 64 bits; integers and enumerations take 32. */
function widthOf(parameter: string) {
  const type = parameter.trim().split(/\s+/)[0];
  const isHandle = new RegExp(`typedef struct \\w+ \\*${type};`).test(header);
  return isHandle || /\*|\bstr$|size_t|ptr|64_t|long long/.test(parameter) ? 64 : 32;
}

const widthsOf = (parameters: string) => (/^(void)?$/.test(parameters) ? [] : parameters.split(',').map(widthOf));

describe.skipIf(preprocessed.status !== 0)('against cuda.h (needs gcc and the CUDA toolkit)', () => {
  it('declares each function with the same parameters', () => {
    for (const [name, parameters] of Object.entries(DRIVER_FUNCTIONS)) {
      // Recent headers name only a later version of some functions that drivers still export. This one's differs.
      if (name === 'cuGraphAddDependencies') continue;
      const [, declared] = new RegExp(`CUresult ${name}(?:_v2)?\\(([^)]*)\\)`).exec(header);
      expect(widthsOf(parameters), name).toEqual(widthsOf(declared));
    }
  });

  it('numbers each attribute the same', () => {
    for (const [name, value] of Object.entries(ATTRIBUTES))
      expect(header).toContain(`CU_DEVICE_ATTRIBUTE_${name} = ${value},`);
  });
});
