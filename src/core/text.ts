import { legacyHookDecode } from '@exodus/bytes/encoding-lite.js';

/** UTF-8, or what a byte-order mark says: Windows' shell and editors save UTF-16. */
export function decodeText(bytes: Uint8Array): string {
  return legacyHookDecode(bytes, 'utf-8');
}
