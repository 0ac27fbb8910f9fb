/** The tuning file: knowledge as JSON. It holds names of candidates and timings, and nothing that can be run. */
import * as v from 'valibot';
import { DTYPES } from '../core/dtype.ts';
import { FileError } from '../core/errors.ts';
import { hashOfText } from '../core/hash.ts';
import { hasTooManyParts, MAX_JSON_PARTS } from '../core/json.ts';
import { amount, list, positive, text } from '../core/schema.ts';
import { DEVICE_KINDS } from '../devices/device.ts';
import { PEAKS } from '../devices/peaks.ts';
import { type DeviceKnowledge, type Knowledge, MAX_BUCKETS, type Standings } from './knowledge.ts';
import { ERRORS_KEPT } from './model.ts';
import { LOAD_FIGURES } from './profile.ts';

const FORMAT = 'ridgepoint-tuning';
const VERSION = 1;
const MAX_DEVICES = 16;
const MAX_OBSERVATIONS = 400;
const MAX_BARRED = 16;
/** Above what the other limits allow a file to reach. */
export const MAX_SNAPSHOT_LENGTH = 32 * 2 ** 20;

const link = v.object({ latencyMs: amount, bytesPerSecond: positive });
const errors = list(v.pipe(v.number(), v.finite()), ERRORS_KEPT);

const PROFILE = v.object({
  source: v.picklist(['quick', 'full']),
  basis: text,
  measuredAt: amount,
  ...PEAKS.entries,
  finishMs: amount,
  upload: link,
  download: link,
  openMs: amount,
  load: v.optional(v.record(v.picklist(LOAD_FIGURES), amount)),
});

const DEVICE = v.object({
  identity: v.object({ kind: v.picklist(DEVICE_KINDS), name: text, driver: text, generator: text }),
  usedAt: amount,
  profile: v.optional(PROFILE),
  errors: v.object({ unseen: errors, seen: errors }),
  observations: list(
    v.object({
      traits: text,
      family: text,
      dtype: v.picklist(DTYPES),
      sizes: list(positive, 8),
      flops: amount,
      bytes: positive,
      ms: positive,
    }),
    MAX_OBSERVATIONS,
  ),
  buckets: list(
    v.object({
      bucket: text,
      winner: v.optional(text),
      speedUp: positive,
      tried: amount,
      barred: list(text, MAX_BARRED),
      isComplete: v.boolean(),
      updatedAt: amount,
    }),
    MAX_BUCKETS,
  ),
});

const ENVELOPE = v.object({
  format: v.literal(FORMAT),
  version: v.number(),
  checksum: v.number(),
  devices: v.unknown(),
});

type DeviceRecord = v.InferOutput<typeof DEVICE>;

const brief = (value: number): number => Number(value.toPrecision(4));

function recordOf({ identity, usedAt, profile, model, buckets }: DeviceKnowledge): object {
  const raced = buckets.entries().filter(([, { updatedAt }]) => updatedAt > 0);
  const describe = ([bucket, standings]: [string, Standings]): object => ({
    bucket,
    ...standings,
    barred: [...standings.barred].slice(-MAX_BARRED),
  });
  return {
    identity,
    usedAt,
    profile,
    errors: { unseen: model.errors.unseen.values.map(brief), seen: model.errors.seen.values.map(brief) },
    observations: model
      .observations(MAX_OBSERVATIONS)
      .map((observation) => ({ ...observation, ms: brief(observation.ms) })),
    buckets: raced.slice(-MAX_BUCKETS).map(describe),
  };
}

export function writeSnapshot(knowledge: Knowledge): string {
  const latest = knowledge.all().sort((a, b) => b.usedAt - a.usedAt);
  const devices = JSON.stringify(latest.slice(0, MAX_DEVICES).map(recordOf));
  return `{"format":"${FORMAT}","version":${VERSION},"checksum":${hashOfText(devices)},"devices":${devices}}\n`;
}

/** Throws a `FileError` that names the cause. */
export function readSnapshot(source: string): DeviceRecord[] {
  const refuse = (cause: string): never => {
    throw new FileError(`not a usable tuning file: ${cause}`);
  };
  if (source.length > MAX_SNAPSHOT_LENGTH) refuse(`it is over the limit of ${MAX_SNAPSHOT_LENGTH / 2 ** 20} MiB`);
  if (hasTooManyParts(source)) refuse(`it has over the limit of ${MAX_JSON_PARTS} parts`);
  const envelope = v.safeParse(v.pipe(v.string(), v.trim(), v.parseJson(), ENVELOPE), source);
  if (!envelope.success) return refuse(`it is not JSON with "format": "${FORMAT}"`);
  const { version, checksum, devices } = envelope.output;
  if (version !== VERSION) refuse(`it has version ${version}, and this release reads version ${VERSION}`);
  const parsed = v.safeParse(list(DEVICE, MAX_DEVICES), devices, { abortEarly: true });
  if (!parsed.success)
    return refuse(`devices.${v.getDotPath(parsed.issues[0]) ?? 'length'}: ${parsed.issues[0].message.slice(0, 100)}`);
  // Over the values and not the bytes, so that a file that was reformatted still opens.
  if (hashOfText(JSON.stringify(devices)) !== checksum) refuse('its contents do not match its checksum');
  return parsed.output;
}

/** The later result of each race stands, and a candidate that either side barred stays barred. */
export function mergeRecords(knowledge: Knowledge, records: readonly DeviceRecord[]): void {
  for (const { identity, usedAt, profile, errors: pastErrors, observations, buckets } of records) {
    const known = knowledge.byIdentity(identity);
    known.usedAt = Math.max(known.usedAt, usedAt);
    if (profile && profile.measuredAt > (known.profile?.measuredAt ?? 0)) known.profile = profile;
    for (const sort of ['unseen', 'seen'] as const) {
      if (known.model.errors[sort].values.length === 0)
        for (const error of pastErrors[sort]) known.model.errors[sort].add(error);
    }
    for (const observation of observations) known.model.observe(observation, false);
    for (const { bucket, barred, winner, ...result } of buckets) {
      const standings = known.standings(bucket);
      if (result.updatedAt > standings.updatedAt) Object.assign(standings, result, { winner });
      for (const name of barred) standings.barred.add(name);
      if (standings.winner !== undefined && standings.barred.has(standings.winner)) standings.winner = undefined;
    }
  }
}
