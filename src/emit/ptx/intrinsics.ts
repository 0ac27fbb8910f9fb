/** The instructions that only NVIDIA cards have. `kernels/gpu/tensor-cores/instructions.ts` says what each one does. */
import type { Instruction, Operand } from '../../ir/kernel.ts';
import { vector, type Writer } from './writer.ts';

type Intrinsic = Extract<Instruction, { kind: 'intrinsic' }>;
type Write = (writer: Writer, intrinsic: Intrinsic) => void;

/** Matrix descriptors hold byte counts in units of 16, in fields of 14 bits. */
const DESCRIPTOR_UNIT_BITS = 4;
const DESCRIPTOR_FIELD = 0x3fff;
/** The upper word: groups of eight rows lie 1024 bytes apart, and are swizzled in 128 bytes. */
const DESCRIPTOR_HIGH = (1024 >> DESCRIPTOR_UNIT_BITS) | (1 << 30);

/** The address that the memory and operand at `position` give. */
function place(writer: Writer, { memories, operands }: Intrinsic, position = 0): string {
  return writer.address(memories[position], operands[position]);
}

function registersOf(writer: Writer, operands: readonly Operand[]): string {
  return vector(operands.flatMap((operand) => writer.registers(operand)));
}

function plain(mnemonic: string): Write {
  return (writer, { immediates }) => writer.line(mnemonic, ...immediates);
}

const copyTensor: Write = (writer, intrinsic) => {
  const [slot, rank, sharers] = intrinsic.immediates as readonly number[];
  const words = intrinsic.operands.slice(2).map((operand) => writer.word(operand));
  const taps = words.slice(rank).map((word) => writer.derive('b16', 'cvt.u16.u32', word));
  const map = writer.temporary('b64');
  writer.tensorMaps = Math.max(writer.tensorMaps, slot + 1);
  writer.line('mov.u64', map, `map${slot}`);
  writer.line('cvta.param.u64', map, map);
  const [mode, multicast] = [taps.length > 0 ? '.im2col' : '', sharers > 1 ? '.multicast::cluster' : ''];
  writer.line(
    `cp.async.bulk.tensor.${rank}d.shared::cluster.global${mode}.mbarrier::complete_tx::bytes${multicast}`,
    place(writer, intrinsic, 0),
    `[${map}, ${vector(words.slice(0, rank))}]`,
    place(writer, intrinsic, 1),
    ...(taps.length > 0 ? [vector(taps)] : []),
    ...(sharers > 1 ? [writer.derive('b16', 'mov.b16', 2 ** sharers - 1)] : []),
  );
};

const warpgroupProduct: Write = (writer, { operands: [a, b, accumulates, ...sums], immediates }) => {
  const [type, offsetA, offsetB, transposeA, transposeB] = immediates;
  const descriptor = (start: Operand, offset: number): string => {
    const [low, whole] = [writer.temporary('b32'), writer.temporary('b64')];
    writer.line('add.s32', low, writer.scalar(start), offset >> DESCRIPTOR_UNIT_BITS);
    writer.line('mov.b64', whole, vector([low, String(DESCRIPTOR_HIGH)]));
    return whole;
  };
  writer.line(
    `wgmma.mma_async.sync.aligned.m64n${8 * sums.length}k16.f32.${type}.${type}`,
    registersOf(writer, sums),
    descriptor(a, offsetA as number),
    descriptor(b, offsetB as number),
    accumulates.constant ?? writer.scalar(accumulates),
    1,
    1,
    transposeA,
    transposeB,
  );
};

const INTRINSICS: Readonly<Record<string, Write>> = {
  packHalves: (writer, { results, operands: [low, high] }) =>
    writer.line('cvt.rn.f16x2.f32', writer.scalar(results[0]), writer.scalar(high), writer.scalar(low)),
  uniform: (writer, { results, operands }) =>
    writer.line('shfl.sync.idx.b32', writer.scalar(results[0]), writer.scalar(operands[0]), 0, 31, -1),
  atomic: (writer, intrinsic) => {
    const { memories, operands, immediates } = intrinsic;
    const mnemonic = `red.${memories[0].space}.${immediates[0]}.${writer.typeOf(operands[1].type)}`;
    writer.line(mnemonic, place(writer, intrinsic), writer.scalar(operands[1]));
  },

  copyAsync: (writer, intrinsic) =>
    writer.line(
      'cp.async.cg.shared.global',
      place(writer, intrinsic, 0),
      place(writer, intrinsic, 1),
      16,
      writer.word(intrinsic.operands[2]),
    ),
  commitCopies: plain('cp.async.commit_group'),
  waitCopies: plain('cp.async.wait_group'),
  loadMatrices: (writer, intrinsic) =>
    writer.line(
      'ldmatrix.sync.aligned.m8n8.x4.shared.b16',
      registersOf(writer, intrinsic.results),
      place(writer, intrinsic),
    ),
  warpProduct: (writer, { operands: [sums, a, b], immediates: [type] }) =>
    writer.line(
      `mma.sync.aligned.m16n8k16.row.col.f32.${type}.${type}.f32`,
      ...[sums, a, b, sums].map((part) => registersOf(writer, [part])),
    ),

  initBarrier: (writer, intrinsic) =>
    writer.line('mbarrier.init.shared::cta.b64', place(writer, intrinsic), intrinsic.immediates[0]),
  publishBarriers: (writer) => {
    writer.line('fence.mbarrier_init.release.cluster');
    writer.line('fence.proxy.async');
  },
  expectBytes: (writer, intrinsic) =>
    writer.line('mbarrier.arrive.expect_tx.shared::cta.b64', '_', place(writer, intrinsic), intrinsic.immediates[0]),
  arrive: (writer, { memories, operands: [index, condition, rank] }) => {
    const pointer = writer.pointer(memories[0], index);
    if (rank) writer.line(`@${writer.scalar(condition)} mapa.shared::cluster.u32`, pointer, pointer, writer.word(rank));
    writer.line(
      `@${writer.scalar(condition)} mbarrier.arrive.shared::${rank ? 'cluster' : 'cta'}.b64`,
      '_',
      `[${pointer}]`,
    );
  },
  waitBarrier: (writer, intrinsic) => {
    const [address, again, isDone] = [place(writer, intrinsic), writer.label(), writer.temporary('pred')];
    writer.place(again);
    writer.line('mbarrier.try_wait.parity.shared::cta.b64', isDone, address, writer.word(intrinsic.operands[1]));
    writer.line(`@!${isDone} bra`, again);
  },
  syncCluster: (writer, { immediates: [size] }) => {
    writer.directives.add(`.explicitcluster\n.reqnctapercluster ${size}, 1, 1`);
    writer.line('barrier.cluster.arrive');
    writer.line('barrier.cluster.wait');
  },
  setRegisters: (writer, { immediates: [direction, count] }) => {
    writer.directives.add('.minnctapersm 1');
    writer.line(`setmaxnreg.${direction}.sync.aligned.u32`, count);
  },
  copyTensor,
  matrixStart: (writer, { results, memories, operands, immediates: [blockBytes] }) => {
    const start = writer.scalar(results[0]);
    writer.line('shr.u32', start, writer.pointer(memories[0], operands[0]), DESCRIPTOR_UNIT_BITS);
    writer.line('and.b32', start, start, DESCRIPTOR_FIELD);
    writer.line('or.b32', start, start, ((blockBytes as number) >> DESCRIPTOR_UNIT_BITS) << 16);
  },
  beginProducts: plain('wgmma.fence.sync.aligned'),
  warpgroupProduct,
  commitProducts: plain('wgmma.commit_group.sync.aligned'),
  waitProducts: plain('wgmma.wait_group.sync.aligned'),
};

export function writeIntrinsic(writer: Writer, intrinsic: Intrinsic): void {
  const write = INTRINSICS[intrinsic.name];
  if (!write) throw new TypeError(`PTX has no intrinsic named ${intrinsic.name}`);
  write(writer, intrinsic);
}
