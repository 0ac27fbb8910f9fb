/** Files of /proc and /sys. The virtual machine's are recorded; the others follow the kernel's documented formats. */
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { onTestFinished } from 'vitest';

type Files = Record<string, string | number>;

export function under(folder: string, files: Files): Files {
  return Object.fromEntries(Object.entries(files).map(([name, text]) => [`${folder}/${name}`, text]));
}

export function plant(files: Files) {
  const root = mkdtempSync(join(tmpdir(), 'ridgepoint-tree-'));
  onTestFinished(() => rmSync(root, { recursive: true }));
  const write = (changes: Files) => {
    for (const [path, text] of Object.entries(changes)) {
      mkdirSync(dirname(join(root, path)), { recursive: true });
      writeFileSync(join(root, path), `${text}\n`);
    }
  };
  write(files);
  return { root, write };
}

export const VIRTUAL_MACHINE = under('proc', {
  stat: [
    'cpu  188073 11403 19119 64248 541 0 286 1224 0 0',
    'cpu0 93002 5697 9515 33367 184 0 75 607 0 0',
    'cpu1 95070 5706 9603 30881 356 0 210 617 0 0',
  ].join('\n'),
  meminfo: 'MemTotal:       24680144 kB\nMemAvailable:   22565640 kB',
  'pressure/cpu':
    'some avg10=39.11 avg60=42.99 avg300=50.53 total=773351104\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=0',
});

export const PACKAGE = 'sys/class/powercap/intel-rapl:0';
export const CORE = 'sys/devices/system/cpu/cpu0';

export const INTEL_LAPTOP = {
  ...VIRTUAL_MACHINE,
  ...under('sys/class/hwmon/hwmon0', { name: 'nvme', temp1_input: 99_000, temp1_label: 'Composite' }),
  ...under('sys/class/hwmon/hwmon1', {
    ...{ name: 'coretemp', temp1_label: 'Package id 0', temp1_input: 58_000, temp1_crit: 100_000 },
    ...{ temp2_label: 'Core 0', temp2_input: 55_000 },
  }),
  ...under('sys/class/hwmon/hwmon2', {
    ...{ name: 'dell_smm', fan1_input: 0, temp1_label: 'Ambient', temp1_input: 27_500 },
    ...{ in0_label: 'Vcore', in0_input: 850 },
  }),
  ...under('sys/class/thermal/thermal_zone0', {
    ...{ type: 'x86_pkg_temp', temp: 58_000, trip_point_0_type: 'critical', trip_point_0_temp: 105_000 },
  }),
  ...under(PACKAGE, {
    ...{ name: 'package-0', energy_uj: 262_140_000_000, max_energy_range_uj: 262_143_000_000 },
    constraint_0_power_limit_uw: 28_000_000,
  }),
  ...under('sys/class/powercap/intel-rapl:0:0', { name: 'core', energy_uj: 1 }),
  ...under('sys/class/powercap/intel-rapl:1', { name: 'psys', energy_uj: 1 }),
  ...under(`${CORE}/cpufreq`, { cpuinfo_min_freq: 400_000, cpuinfo_max_freq: 4_700_000, scaling_cur_freq: 1_200_000 }),
  [`${CORE}/thermal_throttle/package_throttle_total_time_ms`]: 40,
  ...under('sys/class/power_supply/AC', { type: 'Mains', online: 0 }),
  ...under('sys/class/power_supply/BAT0', { type: 'Battery', capacity: 64, status: 'Discharging' }),
  ...under('sys/class/power_supply/hidpp_battery_0', { type: 'Battery', scope: 'Device', capacity: 5 }),
};

export const AMD_DESKTOP = {
  ...VIRTUAL_MACHINE,
  ...under('sys/class/hwmon/hwmon0', { name: 'k10temp', temp1_label: 'Tctl', temp1_input: 71_000 }),
  ...under('sys/class/hwmon/hwmon1', {
    ...{ name: 'amdgpu', temp1_input: 49_000, temp1_crit: 100_000, temp1_emergency: 105_000, fan1_input: 900 },
    ...{ power1_input: 31_000_000, power1_cap: 255_000_000, in0_label: 'vddgfx', in0_input: 775 },
    ...{ freq1_input: 500_000_000, freq2_input: 1_000_000_000 },
  }),
  ...under('sys/class/hwmon/hwmon1/device', {
    uevent: 'DRIVER=amdgpu\nPCI_SLOT_NAME=0000:0a:00.0\nMODALIAS=pci:v00001002',
    ...{ gpu_busy_percent: 12, mem_info_vram_total: 2 ** 34, mem_info_vram_used: 2 ** 30 },
    pp_dpm_sclk: '0: 500Mhz *\n1: 2475Mhz ',
  }),
};

export const ARM_BOARD = {
  ...VIRTUAL_MACHINE,
  ...under('sys/class/thermal/thermal_zone0', {
    ...{ type: 'cpu-thermal', temp: 47_225, trip_point_0_type: 'passive', trip_point_0_temp: 80_000 },
    ...{ trip_point_1_type: 'critical', trip_point_1_temp: -274_000 },
  }),
  ...under(`${CORE}/cpufreq`, {
    scaling_available_frequencies: '600000 1000000 1500000 ',
    scaling_cur_freq: 1_000_000,
  }),
};
