import { mkdtempSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { defineConfig } from 'vitest/config';

export default defineConfig({
  test: {
    include: ['test/**/*.test.ts'],
    testTimeout: 120_000,
    hookTimeout: 120_000,
    // Tests neither read nor write the developer's own tuning cache.
    env: { RIDGEPOINT_CACHE_DIR: mkdtempSync(join(tmpdir(), 'ridgepoint-test-')) },
  },
});
