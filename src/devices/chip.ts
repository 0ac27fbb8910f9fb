import type { DeviceInfo } from './device.ts';

/** One spelling of a card's name for every API that reaches it. Dawn reports names only in this form. */
export function chipNamed(name: string): string {
  return (name.toLowerCase().match(/[a-z0-9]+/g) ?? []).join('-');
}

type Whereabouts = Pick<DeviceInfo, 'chip' | 'pciBusId'>;

/** Two cards of one model differ only in their addresses, which not every API gives. */
export function shareChip(a: Whereabouts, b: Whereabouts): boolean {
  return a.chip === b.chip && (!a.pciBusId || !b.pciBusId || a.pciBusId === b.pciBusId);
}
