/*
 * NVML with three cards: one that answers everything, one that the process is barred from, and a fanless one with no
 * energy counter. -DOLD leaves out the newer functions, -DINIT=N fails to start, and -DNAME="..." names the cards.
 */
#include <stdint.h>
#include <stdio.h>

#ifndef INIT
#define INIT 0
#endif
#ifndef NAME
#define NAME "Mock"
#endif
#define GIB (1ull << 30)
#define GIVE(value) do { if (fault) return fault; *out = (value); return 0; } while (0)
#define FIRST_ONLY if (card != FIRST) { refusals++; return 3; }

/* Handles need more than 32 bits, as addresses do. */
static const uintptr_t FIRST = 0x7f0000000100;
static _Atomic int fault, refusals, celsius = 41, reasons = 1;
static _Atomic uint64_t millijoules = 5000000000000;

void mockFault(int status) { fault = status; }
void mockHeat(int value) { celsius = value; }
void mockReasons(int bits) { reasons = bits; }
void mockSpend(int joules) { millijoules += 1000 * (int64_t)joules; }
int mockRefusals(void) { return refusals; }

int nvmlInit_v2(void) { return INIT; }
int nvmlDeviceGetCount_v2(unsigned *out) { GIVE(3); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *out) { if (index == 1) return 4; GIVE(FIRST + index); }
int nvmlDeviceGetName(uintptr_t card, char *name, unsigned length) { snprintf(name, length, "%s %d", NAME, (int)(card - FIRST)); return 0; }
int nvmlDeviceGetPciInfo_v3(uintptr_t card, char *info) { snprintf(info, 16, "0000:3B:0%d.0", (int)(card - FIRST)); return 0; }
int nvmlDeviceGetUtilizationRates(uintptr_t card, unsigned *out) { out[1] = 9; GIVE(37); }
int nvmlDeviceGetMemoryInfo(uintptr_t card, uint64_t *out) { out[1] = 73 * GIB; out[2] = 7 * GIB; GIVE(80 * GIB); }
int nvmlDeviceGetTemperature(uintptr_t card, int sensor, unsigned *out) { GIVE(celsius); }
int nvmlDeviceGetTemperatureThreshold(uintptr_t card, int kind, unsigned *out) { if (kind == 3) FIRST_ONLY; GIVE(((int[]){95, 92, 99, 87})[kind]); }
int nvmlDeviceGetFanSpeed(uintptr_t card, unsigned *out) { FIRST_ONLY; GIVE(30); }
int nvmlDeviceGetPowerUsage(uintptr_t card, unsigned *out) { GIVE(118500); }
int nvmlDeviceGetEnforcedPowerLimit(uintptr_t card, unsigned *out) { GIVE(700000); }
int nvmlDeviceGetTotalEnergyConsumption(uintptr_t card, uint64_t *out) { FIRST_ONLY; GIVE(millijoules); }
int nvmlDeviceGetClockInfo(uintptr_t card, int clock, unsigned *out) { GIVE(clock == 2 ? 3201 : 1755); }
int nvmlDeviceGetCurrentClocksThrottleReasons(uintptr_t card, uint64_t *out) { GIVE(reasons); }
int nvmlDeviceGetPerformanceState(uintptr_t card, int *out) { GIVE(card == FIRST ? 0 : 32); }

#ifndef OLD
int nvmlDeviceGetMemoryInfo_v2(uintptr_t card, uint64_t *out) {
  if ((uint32_t)out[0] != 0x02000028) return 25;
  out[1] = 80 * GIB; out[2] = GIB; out[3] = 73 * GIB; out[4] = 6 * GIB;
  return fault;
}
int nvmlDeviceGetSupportedPerformanceStates(uintptr_t card, int *states, unsigned bytes) {
  for (unsigned i = 0; i < bytes / sizeof(int); i++) states[i] = i == 0 ? 8 : i == 1 ? 0 : 32;
  return 0;
}
int nvmlDeviceGetMinMaxClockOfPState(uintptr_t card, int clock, int state, unsigned *lowest, unsigned *out) {
  *lowest = 210;
  GIVE(state == 0 ? (clock == 2 ? 3201 : 1980) : (clock == 2 ? 405 : 645));
}
#endif
