/** The Node build, which leaves most packages outside. */
import { readFileSync } from 'node:fs';
import type { BuildOptions, Metafile, Plugin } from 'esbuild';
import { buildBundle } from './build-bundle.ts';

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

export function buildForNode(common: BuildOptions): Promise<Metafile> {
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
    banner: {
      js: "import { createRequire as makeRequire } from 'node:module';\nconst requireBuiltin = makeRequire(import.meta.url);",
    },
  } satisfies BuildOptions;
  return buildBundle(LIBRARY, options, requireBuiltins);
}
