/** `JSON.parse` can take twenty times a text's size in memory, and running out of heap kills the process. */

/** For each of arrays and objects together, of keys, and of commas divided by four. */
export const MAX_JSON_PARTS = 1_100_000;

/** Counts the marks outside strings, which bounds what parsing would build. */
export function hasTooManyParts(text: string): boolean {
  if (text.length <= MAX_JSON_PARTS) return false;
  let [containers, keys, commas] = [0, 0, 0];
  let isQuoted = false;
  for (let at = 0; at < text.length; at++) {
    const mark = text[at];
    if (mark === '"') isQuoted = !isQuoted;
    else if (isQuoted) at += mark === '\\' ? 1 : 0;
    else if (mark === '[' || mark === '{') containers++;
    else if (mark === ':') keys++;
    else if (mark === ',') commas++;
  }
  return Math.max(containers, keys, commas / 4) > MAX_JSON_PARTS;
}
