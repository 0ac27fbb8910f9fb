import type { Instruction } from '../../ir/kernel.ts';
import type { Writer } from './writer.ts';

type Intrinsic = Extract<Instruction, { kind: 'intrinsic' }>;

export function writeIntrinsic(_writer: Writer, { name }: Intrinsic): void {
  throw new TypeError(`PTX has no intrinsic named ${name}`);
}
