/** The Node build, arranged so that a first result loads one file. Node spends about a millisecond on each module. */
import { readFileSync } from 'node:fs';
import { resolve } from 'node:path';
import { type BuildOptions, build, type Metafile, type Plugin } from 'esbuild';

const LIBRARY = 'src/node.ts';
/** Needed for a first result, and the parts that are used are too small to repay being found and loaded apart. */
const INLINED_PACKAGES = ['env-paths', 'valibot'];

/** Importing a built-in module, unlike requiring it, runs every getter on it, which loads streams and more. */
const requireBuiltins: Plugin = {
  name: 'require-builtins',
  setup(bundler) {
    bundler.onResolve({ filter: /^node:(buffer|fs|os|path|process|url)$/ }, ({ path }) => ({
      path,
      namespace: 'builtin',
    }));
    bundler.onLoad({ filter: /./, namespace: 'builtin' }, ({ path }) => ({
      contents: `module.exports = requireBuiltin(${JSON.stringify(path)});`,
    }));
  },
};

/**
 * esbuild makes a chunk for each set of entry points that reach a module. Once every entry point that is loaded later
 * imports the library, all that the library needs at import is reached by the same set. The import itself is then dropped.
 */
function startupInOneChunk({ inputs, outputs }: Metafile): Plugin {
  const startup = new Set([LIBRARY]);
  for (const module of startup) {
    for (const { path, kind } of inputs[module]?.imports ?? []) if (kind === 'import-statement') startup.add(path);
  }
  const later = Object.values(outputs).flatMap(({ entryPoint }) =>
    entryPoint && !startup.has(entryPoint) ? [resolve(entryPoint)] : [],
  );
  return {
    name: 'startup-in-one-chunk',
    setup(bundler) {
      bundler.onResolve({ filter: /^startup$/ }, () => ({ path: resolve(LIBRARY) }));
      bundler.onLoad({ filter: /\.ts$/ }, ({ path }) =>
        later.includes(path)
          ? { contents: `${readFileSync(path, 'utf8')}\nimport 'startup';`, loader: 'ts' }
          : undefined,
      );
    },
  };
}

export async function buildForNode(common: BuildOptions): Promise<Metafile> {
  const { dependencies, optionalDependencies, peerDependencies } = JSON.parse(readFileSync('package.json', 'utf8'));
  const packages = Object.keys({ ...dependencies, ...optionalDependencies, ...peerDependencies });
  const options = {
    ...common,
    entryPoints: { node: LIBRARY, cli: 'src/cli/main.ts' },
    outdir: 'dist',
    platform: 'node',
    target: 'node20',
    external: packages.filter((name) => !INLINED_PACKAGES.includes(name)),
    // Names stay, for stack traces.
    minifyWhitespace: true,
    minifySyntax: true,
    lineLimit: 160,
    logOverride: { 'ignored-bare-import': 'silent' },
    banner: {
      js: "import { createRequire as makeRequire } from 'node:module';\nconst requireBuiltin = makeRequire(import.meta.url);",
    },
  } satisfies BuildOptions;
  const { metafile } = await build({ ...options, write: false, metafile: true });
  await build({ ...options, plugins: [requireBuiltins, startupInOneChunk(metafile)] });
  return metafile;
}
