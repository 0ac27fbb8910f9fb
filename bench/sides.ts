/** Runs each side of a comparison in a process of its own, so that no heap or thread pool is shared. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';

/** Lets the threads of the side that just ran stop spinning. */
const PAUSE_MS = 60;

export interface Side<Question, Answer> {
  ask(question: Question): Promise<Answer>;
  stop(): Promise<unknown>;
}

/** The script answers each line of JSON on its stdin with one on its stdout. */
export function startSide<Question, Answer>(script: URL, args: string[]): Side<Question, Answer> {
  const [command, ...flags] = script.pathname.endsWith('.py') ? ['python3'] : [process.execPath, ...process.execArgv];
  const child = spawn(command, [...flags, fileURLToPath(script), ...args], { stdio: ['pipe', 'pipe', 'inherit'] });
  const exited = once(child, 'exit');
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  return {
    async ask(question) {
      await sleep(PAUSE_MS);
      child.stdin.write(`${JSON.stringify(question)}\n`);
      const { value } = await lines.next();
      if (value === undefined) throw new Error(`${script} ${args.join(' ')} stopped`);
      return JSON.parse(value);
    },
    stop: () => Promise.all([child.stdin.end(), exited]),
  };
}

export async function serve<Question>(answer: (question: Question) => Promise<unknown>): Promise<void> {
  for await (const line of createInterface({ input: process.stdin }))
    console.log(JSON.stringify(await answer(JSON.parse(line))));
}
