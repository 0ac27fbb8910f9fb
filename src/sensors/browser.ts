/** What a page may know: Compute Pressure and the battery, where the browser has them. */
import { messageOf } from '../core/errors.ts';
import { Absent, derive, type Reading } from './reading.ts';
import { absentHost, type CpuReading, type PRESSURE_STATES, type Sensors } from './sensors.ts';

interface PressureObserver {
  observe(source: 'cpu'): Promise<void>;
  disconnect(): void;
}

interface BatteryManager {
  readonly level: number;
  readonly charging: boolean;
}

/** TypeScript's DOM library has neither. */
interface Scope {
  readonly PressureObserver?: new (
    callback: (records: readonly { readonly state: (typeof PRESSURE_STATES)[number] }[]) => void,
  ) => PressureObserver;
  readonly navigator: { readonly hardwareConcurrency: number; getBattery?(): Promise<BatteryManager> };
}

const HIDDEN = 'browsers do not expose it';
/** Browsers sample it about once a second. */
const FIRST_REPORT_MS = 1500;

export async function openBrowserSensors(): Promise<Sensors> {
  const scope = globalThis as unknown as Scope;
  const battery: Reading<BatteryManager> =
    (await scope.navigator.getBattery?.().catch((error) => new Absent(messageOf(error)))) ??
    new Absent('this browser has no Battery Status API');
  let pressure: CpuReading['pressure'] = new Absent('this browser has no Compute Pressure API');
  let observer: PressureObserver | undefined;

  /** Resolves at the first report, which a page that lacks the focus never gets. */
  function observe(Observer: NonNullable<Scope['PressureObserver']>): Promise<void> {
    pressure = new Absent('the browser has not reported it yet');
    return new Promise((resolve) => {
      setTimeout(resolve, FIRST_REPORT_MS);
      observer = new Observer((records) => {
        pressure = records[records.length - 1].state;
        resolve();
      });
      observer.observe('cpu').catch((error) => {
        pressure = new Absent(messageOf(error));
        resolve();
      });
    });
  }

  const unread = absentHost(HIDDEN);
  return {
    async readHost() {
      if (!observer && scope.PressureObserver) await observe(scope.PressureObserver);
      return {
        ...unread,
        cpu: { ...unread.cpu, cores: scope.navigator.hardwareConcurrency, pressure },
        battery: derive(battery, ({ level, charging }) => ({ level, discharging: !charging })),
      };
    },
    readGpus: async () => new Absent(HIDDEN),
    rest() {
      observer?.disconnect();
      observer = undefined;
    },
  };
}
