/**
 * Every call to the WebGPU API. WebGPU throws almost nothing: a bad call yields zeros. So each call that can fail is
 * made inside error scopes.
 *
 * In Node, a child process gets `openDriver` as source text. So it refers to nothing outside itself but its
 * parameters, and names no inner function, which some bundlers would wrap in a helper: it has methods instead.
 */
import type { Awaitable } from '../../core/pacing.ts';
import type { AdapterFacts, Dispatch, Link, MatrixShape, Run, WISHES } from './link.ts';

/** Mapped memory, which is good only until the returned promise settles. */
type Mapped = (bytes: Uint8Array) => Awaitable<unknown>;

export interface Driver extends Link {
  /** As `write` and `read`, with no copy in between. */
  upload(id: number, offset: number, length: number, fill: Mapped): Promise<void>;
  download(id: number, offset: number, length: number, drain: Mapped): Promise<void>;
}

export async function openDriver(
  gpu: GPU,
  powerPreference: GPUPowerPreference,
  wishes: typeof WISHES,
): Promise<Driver> {
  const usage = { mapRead: 1, mapWrite: 2, source: 4, target: 8, uniform: 64, storage: 128, queries: 512 };
  const [computeStage, uniformAlignment] = [4, 256];

  const adapter = await gpu.requestAdapter({ powerPreference });
  if (!adapter) throw new Error('there is no usable adapter');
  const sibling = powerPreference === 'low-power' ? null : await gpu.requestAdapter({ powerPreference: 'low-power' });
  const info: GPUAdapterInfo & { subgroupMatrixConfigs?: Iterable<MatrixShape> } = adapter.info;
  const { vendor, architecture, device: model, description } = info;
  const facts: AdapterFacts = {
    vendor,
    architecture,
    device: model,
    description,
    software: info.isFallbackAdapter || /swiftshader|llvmpipe|software|^warp$/i.test(architecture),
    subgroupSizes: [info.subgroupMinSize ?? 1, info.subgroupMaxSize ?? 1],
    matrixShapes: Array.from(info.subgroupMatrixConfigs ?? [], ({ componentType, resultComponentType, M, N, K }) => ({
      componentType,
      resultComponentType,
      M,
      N,
      K,
    })),
    features: wishes.features.filter((name) => adapter.features.has(name)),
    limits: Object.fromEntries(wishes.limits.map((name) => [name, adapter.limits[name]])) as AdapterFacts['limits'],
    hasLowPowerSibling:
      sibling !== null &&
      (['vendor', 'architecture', 'device'] as const).some((key) => sibling.info[key] !== info[key]),
  };
  const requiredFeatures = facts.features as GPUFeatureName[];
  const device = await adapter.requestDevice({ requiredFeatures, requiredLimits: facts.limits });
  const { queue } = device;

  const buffers = new Map<number, GPUBuffer>();
  const pipelines = new Map<number, { pipeline: GPUComputePipeline; layout: GPUBindGroupLayout }>();
  /** Idle staging buffers, by usage and size. */
  const staging = new Map<string, GPUBuffer[]>();
  const stampCount = 2 * wishes.launchesPerBatch;
  const stamps = facts.features.includes('timestamp-query') && {
    querySet: device.createQuerySet({ type: 'timestamp', count: stampCount }),
    resolved: device.createBuffer({ size: 8 * stampCount, usage: usage.queries | usage.source }),
  };
  let uniforms = device.createBuffer({ size: 1 << 16, usage: usage.uniform | usage.target });

  const own = {
    /** Makes the calls at once, and resolves when they are known to have worked. */
    async checked(calls: () => unknown): Promise<void> {
      const filters = ['validation', 'internal', 'out-of-memory'] as const;
      for (const filter of filters) device.pushErrorScope(filter);
      let scopes: Promise<GPUError | null>[];
      try {
        calls();
      } finally {
        scopes = filters.map(() => device.popErrorScope());
      }
      const error = (await Promise.all(scopes)).find((found) => found);
      if (error) throw new Error(error.message);
    },

    /** Lends a staging buffer. One that was part of a failure is not used again. */
    async staged<T>(kind: number, length: number, use: (buffer: GPUBuffer) => Promise<T>): Promise<T> {
      const size = 4 ** Math.ceil(Math.log2(Math.max(length, 2048) / 2) / 2) * 2;
      const idle = staging.get(`${kind} ${size}`) ?? [];
      staging.set(`${kind} ${size}`, idle);
      const buffer = idle.pop() ?? device.createBuffer({ size, usage: kind });
      try {
        const result = await use(buffer);
        idle.push(buffer);
        return result;
      } catch (error) {
        buffer.destroy();
        throw error;
      }
    },

    submit(record: (encoder: GPUCommandEncoder) => void): Promise<void> {
      return own.checked(() => {
        const encoder = device.createCommandEncoder();
        record(encoder);
        queue.submit([encoder.finish()]);
      });
    },

    /** Copies come in whole words. */
    padded(length: number): number {
      return (length + 3) & ~3;
    },

    /** `runs` go first, in the same submit. */
    download(
      source: GPUBuffer,
      offset: number,
      length: number,
      drain: Mapped,
      runs: readonly Run[] = [],
    ): Promise<void> {
      return own.staged(usage.mapRead | usage.target, length, async (buffer) => {
        const valid = own.submit((encoder) => {
          if (runs.length > 0) own.encode(encoder, runs);
          encoder.copyBufferToBuffer(source, offset, buffer, 0, own.padded(length));
        });
        await Promise.all([valid, buffer.mapAsync(usage.mapRead)]);
        await drain(new Uint8Array(buffer.getMappedRange(), 0, length));
        buffer.unmap();
      });
    },

    /** The bytes of uniform buffer that a dispatch takes. */
    span({ words }: Dispatch): number {
      return Math.ceil((4 * words.length + 16) / uniformAlignment) * uniformAlignment;
    },

    dispatch(pass: GPUComputePassEncoder, dispatch: Dispatch, wordOffset: number): void {
      const compiled = pipelines.get(dispatch.pipeline);
      if (!compiled) throw new Error('a pipeline was used after its release');
      const resources = [
        { buffer: uniforms, offset: wordOffset, size: own.span(dispatch) },
        ...dispatch.bindings.map(([id, offset, size]) => ({ buffer: buffers.get(id) as GPUBuffer, offset, size })),
      ];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      pass.setPipeline(compiled.pipeline);
      pass.setBindGroup(0, device.createBindGroup({ layout: compiled.layout, entries }));
      pass.dispatchWorkgroups(dispatch.groups[0], dispatch.groups[1] ?? 1, dispatch.groups[2] ?? 1);
    },

    /** Untimed runs share a pass. A timed one has its own, between two timestamps. */
    encode(encoder: GPUCommandEncoder, runs: readonly Run[]): void {
      const wordBytes = runs.flatMap((run) => run.dispatches).reduce((sum, dispatch) => sum + own.span(dispatch), 0);
      if (wordBytes > uniforms.size) {
        uniforms.destroy();
        uniforms = device.createBuffer({ size: 2 * wordBytes, usage: usage.uniform | usage.target });
      }
      const words = new Int32Array(wordBytes / 4);
      let [wordOffset, stamp] = [0, 0];
      let pass: GPUComputePassEncoder | undefined;
      for (const [position, { dispatches, timed }] of runs.entries()) {
        if (timed && stamps) {
          const { querySet } = stamps;
          const timestampWrites = { querySet, beginningOfPassWriteIndex: stamp++, endOfPassWriteIndex: stamp++ };
          pass = encoder.beginComputePass({ timestampWrites });
        }
        pass ??= encoder.beginComputePass();
        for (const dispatch of dispatches) {
          words.set(dispatch.words, wordOffset / 4);
          own.dispatch(pass, dispatch, wordOffset);
          wordOffset += own.span(dispatch);
        }
        if (timed || (runs[position + 1]?.timed ?? true)) {
          pass.end();
          pass = undefined;
        }
      }
      if (stamps && stamp > 0) encoder.resolveQuerySet(stamps.querySet, 0, stamp, stamps.resolved, 0);
      queue.writeBuffer(uniforms, 0, words);
    },

    /** With no timestamps, a run takes from when the work before it is seen to be done until it is. */
    async timeByClock(run: Run): Promise<number> {
      const started = queue.onSubmittedWorkDone().then(() => performance.now());
      await Promise.all([own.submit((encoder) => own.encode(encoder, [run])), queue.onSubmittedWorkDone()]);
      return performance.now() - (await started);
    },
  };

  return {
    facts,
    lost: device.lost.then(({ message, reason }) => message || reason),

    createBuffer(id, size): Promise<void> {
      const kind = usage.storage | usage.source | usage.target;
      return own.checked(() => buffers.set(id, device.createBuffer({ size, usage: kind })));
    },

    async createPipeline(id, code, writable): Promise<void> {
      const types: GPUBufferBindingType[] = writable.map((can) => (can ? 'storage' : 'read-only-storage'));
      types.unshift('uniform');
      const entries = types.map((type, binding) => ({ binding, visibility: computeStage, buffer: { type } }));
      let built: Promise<unknown> = Promise.resolve();
      const valid = own.checked(() => {
        const layout = device.createBindGroupLayout({ entries });
        const compute = { module: device.createShaderModule({ code }), entryPoint: 'main' };
        built = device
          .createComputePipelineAsync({ layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }), compute })
          .then((pipeline) => pipelines.set(id, { pipeline, layout }));
      });
      // The scope's message says what is wrong with the shader, so it goes first.
      await Promise.allSettled([valid, built]);
      await valid;
      await built;
    },

    release(id): void {
      buffers.get(id)?.destroy();
      buffers.delete(id);
      pipelines.delete(id);
    },

    async submit(runs): Promise<number[]> {
      const timedCount = runs.filter(({ timed }) => timed).length;
      if (timedCount > 0 && !stamps) {
        const times = await Promise.all(runs.map((run) => own.timeByClock(run)));
        return times.filter((_, position) => runs[position].timed);
      }
      const times: number[] = [];
      if (!stamps || timedCount === 0) return own.submit((encoder) => own.encode(encoder, runs)).then(() => times);
      await own.download(
        stamps.resolved,
        0,
        16 * timedCount,
        (bytes) => {
          const ticks = new BigInt64Array(bytes.buffer, 0, 2 * timedCount);
          for (let at = 0; at < ticks.length; at += 2) times.push(Number(ticks[at + 1] - ticks[at]) / 1e6);
        },
        runs,
      );
      return times;
    },

    write(id, offset, bytes): void {
      const whole = bytes.length & ~3;
      const buffer = buffers.get(id) as GPUBuffer;
      if (whole > 0) queue.writeBuffer(buffer, offset, bytes.subarray(0, whole) as Uint8Array<ArrayBuffer>);
      if (whole === bytes.length) return;
      const tail = new Uint8Array(4);
      tail.set(bytes.subarray(whole));
      queue.writeBuffer(buffer, offset + whole, tail);
    },

    read(id, offset, bytes): Promise<void> {
      return own.download(buffers.get(id) as GPUBuffer, offset, bytes.length, (mapped) => bytes.set(mapped));
    },

    upload(id, offset, length, fill): Promise<void> {
      return own.staged(usage.mapWrite | usage.source, length, async (buffer) => {
        await buffer.mapAsync(usage.mapWrite);
        await fill(new Uint8Array(buffer.getMappedRange(), 0, length));
        buffer.unmap();
        const target = buffers.get(id) as GPUBuffer;
        await own.submit((encoder) => encoder.copyBufferToBuffer(buffer, 0, target, offset, own.padded(length)));
      });
    },

    download(id, offset, length, drain): Promise<void> {
      return own.download(buffers.get(id) as GPUBuffer, offset, length, drain);
    },

    async finish(): Promise<void> {
      await queue.onSubmittedWorkDone();
    },

    close(): void {
      device.destroy();
    },
  };
}
