/** Bundles the package, since loading its modules one by one would take longer than a first result may. */
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Metafile } from 'esbuild';
import { buildBundle } from './build-bundle.ts';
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

/** Packages that are copied into a bundle take their licences along. */
function licencesOf(bundles: readonly Metafile[]): string {
  const inputs = bundles.flatMap((bundle) => Object.keys(bundle.inputs));
  const folders = new Set(inputs.flatMap((path) => path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []));
  const noticeOf = (folder: string): string => {
    const files = readdirSync(folder).filter((file) => /^licen[cs]e/i.test(file));
    const texts = files.map((file) => readFileSync(join(folder, file), 'utf8'));
    return [`==== ${folder.split('node_modules/').at(-1)} ====`, ...texts].join('\n\n');
  };
  return [...folders].sort().map(noticeOf).join('\n');
}

rmSync('dist', { recursive: true, force: true });
const common = {
  chunkNames: 'chunks/[name]-[hash]',
  bundle: true,
  splitting: true,
  format: 'esm',
  define: { GENERATOR_HASH: JSON.stringify(generatorHash()) },
} as const;
const node = await buildForNode(common);
// With its dependencies inside, so that a page can also import it with no bundler.
const browser = await buildBundle('src/browser.ts', {
  ...common,
  entryPoints: { index: 'src/browser.ts' },
  outdir: 'dist/browser',
  platform: 'browser',
  target: 'es2023',
  minify: true,
});
writeFileSync('dist/THIRD-PARTY-LICENSES.txt', licencesOf([node, browser]));
execFileSync(process.execPath, [join('node_modules', 'typescript', 'bin', 'tsc'), '--noCheck'], { stdio: 'inherit' });
