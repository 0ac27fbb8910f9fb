/** Loads and stores. None touches a byte outside its lanes, or past its `count`. */
import { type Access, bytesPerLane, ELEMENT_BYTES, type Instruction, type Operand } from '../../../ir/kernel.ts';
import { CONDITION, X86 } from '../encodings.ts';
import type { Address, Virtual } from '../machine.ts';
import { type Lowering, laneBytes, sizeOf } from './context.ts';
import { narrow, widen } from './conversions.ts';
import { choose, compare, elementAddress } from './indices.ts';
import { broadcast } from './lanes.ts';
import { blend, leadingLanes } from './masks.ts';

type Load = Extract<Instruction, { kind: 'load' }>;
type Store = Extract<Instruction, { kind: 'store' }>;

export function addressOf(code: Lowering, { memory, index, offset }: Access): Address {
  return elementAddress(code, code.buffers[memory.slot], code.value(index), offset, ELEMENT_BYTES[memory.element]);
}

export function lowerLoad(code: Lowering, load: Load): Virtual {
  const { result, splat } = load;
  const address = addressOf(code, load);
  const elementBytes = bytesPerLane(load);
  const [width, size] = [laneBytes(result), sizeOf(result)];
  const count = load.count && code.value(load.count);
  if (!splat) return loadLanes(code, address, elementBytes, result, count);
  const scalar = { ...result, lanes: 1 };
  if (count) {
    const element = loadLanes(code, address, elementBytes, scalar, choose(code, CONDITION.lt, count, code.integer(1)));
    const mask = leadingLanes(code, count, width, size);
    return blend(code, mask, width, size, broadcast(code, element, width, size), code.vector(size, [0]));
  }
  return broadcast(code, elementBytes < 4 ? loadLanes(code, address, elementBytes, scalar) : address, width, size);
}

function loadLanes(code: Lowering, address: Address, elementBytes: number, result: Operand, count?: Virtual): Virtual {
  const size = sizeOf(result);
  const bytes = wholeBytes(result, elementBytes, count);
  if (bytes) {
    // Narrow loads clear the rest of the register.
    const loaded = loadBytes(code, address, bytes, elementBytes < 4 ? 16 : size);
    return elementBytes < 4 && result.lanes > 1 ? widen(code, loaded, elementBytes, size) : loaded;
  }
  const lanes = count as Virtual;
  if (code.avx512 || elementBytes >= 4) {
    const mask = leadingLanes(code, lanes, laneBytes(result), size);
    if (!code.avx512) return code.binary(X86.vmaskmovps, size, mask, address);
    const encoding = [X86.vpmovzxbd, X86.vpmovzxwd, X86.vmovups, X86.vmovupd][Math.log2(elementBytes)];
    return code.compute(encoding, size, { rm: address, mask, zeroing: true });
  }
  const packed = code.variable(code.vector(16, [0]));
  eachLane(code, address, elementBytes, result.lanes, lanes, (element, lane) => {
    code.assign(packed, code.binary(elementBytes === 1 ? X86.vpinsrb : X86.vpinsrw, 16, packed, element, lane));
  });
  return widen(code, packed, elementBytes, size);
}

function loadBytes(code: Lowering, address: Address, bytes: number, size: number): Virtual {
  if (bytes < 4) return code.unary(X86.vmovd, 16, code.unary(bytes === 1 ? X86.movzxByte : X86.movzxWord, 4, address));
  const loaded = code.unary(
    bytes === 4 ? X86.vmovss : bytes === 8 ? X86.vmovsd : X86.vmovups,
    Math.max(bytes, 16),
    address,
  );
  loaded.bytes = Math.max(loaded.bytes, size);
  return loaded;
}

export function lowerStore(code: Lowering, store: Store): void {
  const { value } = store;
  const address = addressOf(code, store);
  const elementBytes = bytesPerLane(store);
  const size = sizeOf(value);
  const count = store.count && code.value(store.count);
  const bytes = wholeBytes(value, elementBytes, count);
  const packed = (): Virtual => (elementBytes < 4 ? narrow(code, value, elementBytes) : code.value(value));
  if (bytes) {
    storeBytes(code, address, packed(), bytes, store.streaming);
  } else if (code.avx512 || elementBytes >= 4) {
    const mask = leadingLanes(code, count as Virtual, laneBytes(value), size);
    const encoding = [X86.vpmovdb, X86.vpmovdw, X86.vmovupsStore, X86.vmovupdStore][Math.log2(elementBytes)];
    if (code.avx512) code.effect(encoding, size, { reg: code.value(value), rm: address, mask });
    else code.effect(X86.vmaskmovpsStore, size, { reg: code.value(value), vvvv: mask, rm: address });
  } else {
    const reg = packed();
    eachLane(code, address, elementBytes, value.lanes, count as Virtual, (element, lane) => {
      code.effect(elementBytes === 1 ? X86.vpextrb : X86.vpextrw, 16, { reg, rm: element, immediate: lane });
    });
  }
}

function storeBytes(code: Lowering, rm: Address, reg: Virtual, bytes: number, streaming: boolean): void {
  const encoding = [X86.vpextrb, X86.vpextrw, X86.vmovssStore, X86.vmovsdStore][Math.log2(bytes)] ?? X86.vmovupsStore;
  const store = (): void => code.effect(encoding, Math.max(bytes, 16), { reg, rm });
  if (!streaming || bytes < 16) {
    store();
    return;
  }
  // A non-temporal store faults unless it is aligned, which the IR does not promise.
  code.streams = true;
  code.effect(X86.testImmediate, 4, { rm: code.unary(X86.lea, 8, rm), immediate: bytes - 1 });
  code.branch(
    CONDITION.eq,
    code.side(() => code.effect(X86.vmovntps, bytes, { reg, rm })),
    code.side(store),
  );
}

/** The bytes accessed, if they are known and one plain instruction covers exactly those; otherwise 0. */
function wholeBytes({ lanes }: Operand, elementBytes: number, count: Virtual | undefined): number {
  const bytes = (count ? (count.integer ?? 0) : lanes) * elementBytes;
  return bytes & (bytes - 1) ? 0 : bytes;
}

/** AVX2 cannot mask bytes or 16-bit words, so they go one at a time. */
function eachLane(
  code: Lowering,
  address: Address,
  elementBytes: number,
  lanes: number,
  count: Virtual,
  access: (element: Address, lane: number) => void,
  lane = 0,
): void {
  if (lane === (count.integer ?? lanes)) return;
  const fromHere = (): void => {
    access({ ...address, displacement: address.displacement + lane * elementBytes }, lane);
    eachLane(code, address, elementBytes, lanes, count, access, lane + 1);
  };
  if (count.integer === undefined) {
    compare(code, count, code.integer(lane));
    code.branch(CONDITION.gt, code.side(fromHere));
  } else {
    fromHere();
  }
}
