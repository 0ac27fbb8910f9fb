/** Apart from the readers and writers, which load only when they are used. */
export const FILE_FORMATS = ['npy', 'npz', 'safetensors'] as const;
export type FileFormat = (typeof FILE_FORMATS)[number];
