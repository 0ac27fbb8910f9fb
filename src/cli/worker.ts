/** `ridgepoint worker`: offers this machine's devices to others, through a NATS server. */
import { readFile } from 'node:fs/promises';
import { hostname } from 'node:os';
import { type Command, InvalidArgumentError } from 'commander';
import { decodeText } from '../core/text.ts';
import { nodePlatform, optionsFromEnvironment } from '../node-platform.ts';
import { defaultLimits } from '../worker/limits.ts';
import { type CommonOptions, deviceOption, jsonOption, parseInteger } from './options.ts';
import { figure, oneLine, progress, report } from './output.ts';

const MIB = 2 ** 20;

interface WorkerOptions extends CommonOptions {
  readonly server: string;
  readonly name: string;
  readonly threads?: number;
  readonly memory: number;
  readonly maxOperations: number;
  readonly maxClients: number;
  readonly lease: number;
  readonly tokenFile?: string;
  readonly credentials?: string;
  readonly tlsCa?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
}

function parsePositive(text: string): number {
  if (!(Number(text) > 0 && Number.isFinite(Number(text)))) throw new InvalidArgumentError('It must be above 0.');
  return Number(text);
}

async function work(options: WorkerOptions): Promise<void> {
  const { name, device, threads, tokenFile, tlsCa, tlsCert, tlsKey, maxOperations, maxClients } = options;
  const [{ Worker }, { serve }] = await Promise.all([import('../worker/worker.ts'), import('../worker/service.ts')]);
  const defaults = optionsFromEnvironment();
  const limits = {
    memoryBytes: Math.floor(options.memory * MIB),
    maxOperations,
    maxClients,
    leaseMs: 1000 * options.lease,
  };
  const worker = new Worker(nodePlatform, { ...defaults, devices: device ?? defaults.devices, threads }, limits);
  progress('Connecting, and measuring the devices');
  const { offer, stopped, stop } = await serve(worker, name, {
    servers: options.server.split(','),
    token: tokenFile && decodeText(await readFile(tokenFile)).trim(),
    credentialsFile: options.credentials,
    tls: tlsCa || tlsCert || tlsKey ? { caFile: tlsCa, certFile: tlsCert, keyFile: tlsKey } : undefined,
  });
  // A failure to stop is reported through `stopped`.
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => stop().catch(() => {}));
  report(options, { device: `remote:${name}`, ...offer }, ({ device: id, peaks, memoryBytes }) => {
    const speed = figure(peaks.flopsPerSecond.f32 / 1e9);
    return oneLine(`Serving ${id}: ${offer.name}, ${speed} GFLOP/s, ${figure(memoryBytes / MIB)} MiB for tensors`);
  });
  await stopped;
}

export function registerWorker(program: Command): void {
  const limits = defaultLimits();
  program
    .command('worker')
    .description('offer this machine’s devices to others, through a NATS server')
    .requiredOption('--server <urls>', 'NATS server URLs, separated by commas')
    .option(
      '--name <name>',
      'clients see it as remote:NAME',
      hostname()
        .replace(/[^\w-]/g, '-')
        .slice(0, 64),
    )
    .addOption(deviceOption())
    .option('--threads <count>', 'the most CPU threads to compute on', parseInteger)
    .option('--memory <MiB>', 'for all clients’ tensors', parsePositive, Math.floor(limits.memoryBytes / MIB))
    .option('--max-operations <count>', 'the most arithmetic in one step', parsePositive, limits.maxOperations)
    .option('--max-clients <count>', 'sessions at a time', parsePositive, limits.maxClients)
    .option('--lease <seconds>', 'how long a silent client keeps its tensors', parsePositive, limits.leaseMs / 1000)
    .option('--token-file <path>', 'a file that holds the server’s token')
    .option('--credentials <path>', 'a NATS credentials file')
    .option('--tls-ca <path>', 'the certificate authority to trust, as PEM')
    .option('--tls-cert <path>', 'this worker’s certificate')
    .option('--tls-key <path>', 'its private key')
    .addOption(jsonOption())
    .action(work);
}
