/**
 * The x86-64 emitter: a kernel becomes the function `kernel(block, task, thread)`, where `block` points at doubles
 * that hold each buffer's address and then each argument. The code is position independent, and leaves MXCSR alone.
 *
 *     lower/ → recorder (hoists, shares) → peephole → liveness → allocator → assembler
 */
import { runToEnd } from '../../core/pacing.ts';
import type { Dialect } from '../../ir/builder.ts';
import type { Kernel } from '../../ir/kernel.ts';
import { Allocator } from './allocator.ts';
import { Assembler, Label } from './assembler.ts';
import { type Convention, enterFrame, leaveFrame } from './convention.ts';
import { BARE } from './encodings.ts';
import { analyseLiveness } from './liveness.ts';
import { lowerKernel } from './lower/kernel.ts';
import { dropDeadCode, foldLoads } from './peephole.ts';
import { RegisterFile } from './register-file.ts';

export const X86_DIALECT: Dialect = { indexBits: 64, fusedMultiplyAdd: true, nativeHalf: true };

interface X86Target {
  /** 32 for AVX2 with FMA, F16C and BMI2; 64 for those and AVX-512 F, VL, BW and DQ. */
  readonly vectorBytes: 32 | 64;
  readonly convention: Convention;
}

/** The entry point is the first byte, which has to lie at a multiple of 64. */
export function emitX86(kernel: Kernel, target: X86Target): Uint8Array {
  return runToEnd(emitX86InSteps(kernel, target));
}

/** The same with pauses, since a large kernel can take tens of milliseconds before this code is itself compiled. */
export function* emitX86InSteps(kernel: Kernel, { vectorBytes, convention }: X86Target): Generator<void, Uint8Array> {
  const { nodes, parameters, streams } = yield* lowerKernel(kernel, vectorBytes);
  dropDeadCode(nodes);
  foldLoads(nodes, vectorBytes === 64);
  yield;
  analyseLiveness(nodes);
  yield;

  const assembler = new Assembler();
  const file = new RegisterFile(assembler, vectorBytes);
  for (const [position, parameter] of parameters.entries()) {
    if (parameter.end > 0) file.occupy(parameter, convention.arguments[position], true);
  }
  // What the prologue saves is known only once the body has been emitted, so it lies after the body.
  const prologue = new Label();
  assembler.jump(prologue);
  const body = assembler.bind();
  yield* new Allocator(assembler, file).emit(nodes);
  const frame = {
    general: convention.savedGeneral.filter((register) => file.touched.general & (1 << register)),
    vectors: convention.savedVectors.filter((register) => file.touched.vector & (1 << register)),
    localBytes: file.frameBytes,
  };
  // Streaming stores are not ordered with the store by which a thread says that it is done.
  if (streams) assembler.bare(BARE.sfence);
  assembler.bare(BARE.vzeroupper);
  leaveFrame(assembler, frame);
  assembler.bare(BARE.ret);
  assembler.bind(prologue);
  enterFrame(assembler, frame);
  assembler.jump(body);
  return assembler.finish();
}
