/** The subgroup-matrix intrinsics, in Dawn's experimental extension of WGSL. */
import type { FragmentIntrinsic } from '../../kernels/gpu/subgroup-matrices/fragments.ts';
import type { InstructionOf, SourceWriter } from '../source/writer.ts';
import type { Storage } from './storage.ts';

export const FRAGMENT_DIRECTIVES = [
  'enable f16;',
  'enable chromium_experimental_subgroup_matrix;',
  // A fragment's place is the same across a subgroup, but WGSL can only prove that of whole workgroups.
  'diagnostic(off, chromium.subgroup_matrix_uniformity);',
];

/** WGSL gives a matrix's columns before its rows, and counts offsets and pitches in the array's units. */
export function fragmentStatement(
  writer: SourceWriter,
  { name, operands, immediates: [fragment, ...rest] }: InstructionOf<'intrinsic'>,
  [storage]: readonly Storage[],
): string {
  const matrix = `matrix${fragment}`;
  const start = (): string => `&${storage.name}, u32(${writer.scalar(operands[0])}) / ${storage.unitWords}u`;
  const pitch = (): string => `${Number(rest[0]) / storage.unitWords}u`;
  switch (name as FragmentIntrinsic) {
    case 'fragment.zero':
      return `var ${matrix} = subgroup_matrix_result<f32, ${rest[1]}, ${rest[0]}>();`;
    case 'fragment.load': {
      const [, role, order, rows, columns] = rest;
      const type = `subgroup_matrix_${role}<f16, ${columns}, ${rows}>`;
      return `let ${matrix} = subgroupMatrixLoad<${type}, ${order}_major>(${start()}, ${pitch()});`;
    }
    case 'fragment.accumulate':
      return `${matrix} = subgroupMatrixMultiplyAccumulate(matrix${rest[0]}, matrix${rest[1]}, ${matrix});`;
    case 'fragment.store':
      return `subgroupMatrixStore<row_major>(${start()}, ${matrix}, ${pitch()});`;
    default:
      throw new TypeError(`WGSL emitter: no intrinsic ${name}`);
  }
}
