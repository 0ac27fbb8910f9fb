/** Building blocks for checking data from files and other processes. */
import * as v from 'valibot';

export const text = v.pipe(v.string(), v.maxLength(500));
export const amount = v.pipe(v.number(), v.finite(), v.minValue(0));
export const positive = v.pipe(v.number(), v.finite(), v.minValue(1e-12));

export const whole = (least: number, most: number): v.GenericSchema<number> =>
  v.pipe(v.number(), v.integer(), v.minValue(least), v.maxValue(most));

/** Checks the length before it looks at any item. */
export const list = <Item extends v.GenericSchema>(
  item: Item,
  most: number,
  least = 0,
): v.GenericSchema<unknown, v.InferOutput<Item>[]> =>
  v.pipe(v.array(v.unknown()), v.minLength(least), v.maxLength(most), v.array(item));

/** Throws what `refuse` makes of the first fault. */
export function parse<Output>(
  schema: v.GenericSchema<unknown, Output>,
  data: unknown,
  refuse: (fault: string) => Error,
): Output {
  const parsed = v.safeParse(schema, data, { abortEarly: true });
  if (parsed.success) return parsed.output;
  const [issue] = parsed.issues;
  throw refuse(`${v.getDotPath(issue) ?? 'it'}: ${issue.message}`.slice(0, 200));
}
