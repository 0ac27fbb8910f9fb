/** [height, width] */
export type Pair = readonly [number, number];

/** A window that slides over an image. Tap t of output o reads position o × stride + t × dilation − padding. */
export interface Window {
  readonly size: Pair;
  readonly stride: Pair;
  readonly dilation: Pair;
  /** Before the top and left edges. What follows the other two edges shows in the output's shape. */
  readonly padding: Pair;
}
