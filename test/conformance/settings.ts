/**
 * What the suite reads from the environment:
 *
 * - `RIDGEPOINT_DEVICES`: the kinds of device to test, such as `cpu,wasm`. By default, all the hardware present.
 * - `CONFORMANCE_EFFORT`: multiplies the number of random cases and of random schedules.
 * - `CONFORMANCE_SEED`: picks other cases, data and schedules.
 * - `CONFORMANCE_CANDIDATES`: a regular expression. Every candidate whose name matches is forced, in place of a sample.
 */
const { RIDGEPOINT_DEVICES, CONFORMANCE_EFFORT, CONFORMANCE_SEED, CONFORMANCE_CANDIDATES } = process.env;

export const NAMED_DEVICES = RIDGEPOINT_DEVICES ? RIDGEPOINT_DEVICES.split(',').map((name) => name.trim()) : undefined;
export const EFFORT = Number(CONFORMANCE_EFFORT ?? 1);
export const SEED = Number(CONFORMANCE_SEED ?? 1);
export const CANDIDATE_PATTERN = CONFORMANCE_CANDIDATES ? new RegExp(CONFORMANCE_CANDIDATES) : undefined;
