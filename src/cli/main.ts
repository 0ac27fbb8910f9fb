#!/usr/bin/env node
/** The `ridgepoint` command. Each subcommand has a file, which exports a function that registers it. */
import { createRequire } from 'node:module';
import { Command } from 'commander';
import { messageOf } from '../core/errors.ts';
import { registerBench } from './bench.ts';
import { registerDevices } from './devices.ts';
import { registerExplain } from './explain.ts';
import { clearProgress, oneLine } from './output.ts';
import { registerReport } from './report.ts';
import { registerRun } from './run.ts';
import { registerTop } from './top.ts';
import { registerTune } from './tune.ts';
import { registerWorker } from './worker.ts';

const COMMANDS: readonly ((program: Command) => void)[] = [
  registerRun,
  registerDevices,
  registerExplain,
  registerTune,
  registerBench,
  registerTop,
  registerReport,
  registerWorker,
];

const { description, version } = createRequire(import.meta.url)('ridgepoint/package.json');
const program = new Command('ridgepoint').description(description).version(version);
program.configureOutput({
  outputError: (text, write) => write(`ridgepoint: ${oneLine(text.replace(/^error: /, ''))}\n`),
});
for (const register of COMMANDS) register(program);

function fail(cause: string): void {
  clearProgress();
  process.stderr.write(`ridgepoint: ${oneLine(cause)}\n`);
  process.exitCode = 1;
}

// A reader such as `head` may stop early, which is no failure.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code !== 'EPIPE') fail(`cannot write the output: ${error.message}`);
  process.exit();
});

try {
  await program.parseAsync();
} catch (error) {
  fail(messageOf(error));
}
