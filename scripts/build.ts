/** Bundles the package, since loading its modules one by one would take longer than a first result may. */
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { build } from 'esbuild';
import { buildForNode } from './build-node.ts';

/** Cached timings are kept only while the code that generates kernels is unchanged. */
function generatorHash(): string {
  const hash = createHash('sha256');
  for (const folder of ['ir', 'ops', 'kernels', 'emit'].map((name) => join('src', name))) {
    const files = readdirSync(folder, { recursive: true, encoding: 'utf8' }).filter((file) => file.endsWith('.ts'));
    for (const file of files.sort()) hash.update(readFileSync(join(folder, file)));
  }
  return hash.digest('hex').slice(0, 16);
}

rmSync('dist', { recursive: true, force: true });
const common = {
  chunkNames: 'chunks/[name]-[hash]',
  bundle: true,
  splitting: true,
  format: 'esm',
  define: { GENERATOR_HASH: JSON.stringify(generatorHash()) },
} as const;
await buildForNode(common);
// With its dependencies inside, so that a page can also import it with no bundler.
await build({
  ...common,
  entryPoints: { index: 'src/browser.ts' },
  outdir: 'dist/browser',
  platform: 'browser',
  target: 'es2023',
  minify: true,
});
execFileSync(process.execPath, [join('node_modules', 'typescript', 'bin', 'tsc'), '--noCheck'], { stdio: 'inherit' });
