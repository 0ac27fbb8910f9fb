import { noise } from '../figures.ts';

export const [ROWS, WIDTH] = [20_000, 128];
export const CORPUS: Float32Array = noise(ROWS * WIDTH, 1);

/** Searches the first `rows` embeddings for each query's `k` nearest by cosine. */
export interface Search {
  readonly queries: number[][];
  readonly rows: number;
  readonly k: number;
}

export interface Found {
  readonly indices: number[];
  readonly scores: number[];
}

/** Since the last one was asked for. */
export interface Health {
  readonly residentMb: number;
  readonly delayP99Ms: number;
  readonly delayMaxMs: number;
}
