/** Arranges a bundle so that importing it loads one file. Each costs Node about a millisecond, and a page a request. */
import { readFileSync } from 'node:fs';
import { resolve } from 'node:path';
import { type BuildOptions, build, type Metafile, type Plugin } from 'esbuild';

/**
 * esbuild makes a chunk for each set of entry points that reach a module. Once every entry point that is loaded later
 * imports the library, all that the library needs at import is reached by the same set. The import itself is then dropped.
 */
function startupInOneChunk(library: string, { inputs, outputs }: Metafile): Plugin {
  const startup = new Set([library]);
  for (const module of startup) {
    for (const { path, kind } of inputs[module]?.imports ?? []) if (kind === 'import-statement') startup.add(path);
  }
  const later = Object.values(outputs).flatMap(({ entryPoint }) =>
    entryPoint && !startup.has(entryPoint) ? [resolve(entryPoint)] : [],
  );
  return {
    name: 'startup-in-one-chunk',
    setup(bundler) {
      bundler.onResolve({ filter: /^startup$/ }, () => ({ path: resolve(library) }));
      bundler.onLoad({ filter: /\.ts$/ }, ({ path }) =>
        later.includes(path)
          ? { contents: `${readFileSync(path, 'utf8')}\nimport 'startup';`, loader: 'ts' }
          : undefined,
      );
    },
  };
}

export async function buildBundle(library: string, options: BuildOptions, ...plugins: Plugin[]): Promise<Metafile> {
  const quiet: BuildOptions = { ...options, logOverride: { 'ignored-bare-import': 'silent' } };
  const { metafile } = await build({ ...quiet, write: false, metafile: true });
  await build({ ...quiet, plugins: [...plugins, startupInOneChunk(library, metafile)] });
  return metafile;
}
