/*
 * A CUDA driver with two cards whose memory is the host's. It insists on a current context as the real one does.
 * Every kernel does the same thing: it adds its third parameter, a float, to buffer 1 and stores that in buffer 0,
 * one element per workgroup.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define INSIDE if (!current) return 201; if (fault) return fault
#define MEMORY_BYTES (64 << 20)

typedef struct { float *output, *input, addend; unsigned count; } Work;
typedef struct { int length, chained; Work nodes[64]; } Graph;
typedef struct { void *function; unsigned grid[3], block[3], shared; void **parameters, **extra; } Node;

static __thread intptr_t current;
static _Atomic int fault, contexts, objects, launches, graphLaunches, refuseLaunch;
static _Atomic size_t used;
static _Atomic double busyUntil;

static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec * 1e3 + t.tv_nsec / 1e6; }
static int make(void **handle, size_t bytes) { INSIDE; *handle = calloc(1, bytes); objects++; return 0; }
static int unmake(void *handle) { INSIDE; free(handle); objects--; return 0; }
static Work workOf(void **p, unsigned count) { return (Work){*(float **)p[0], *(float **)p[1], *(float *)p[2], count}; }
static void run(Work w) { for (unsigned i = 0; i < w.count; i++) w.output[i] = w.input[i] + w.addend; }

void mockFault(int status) { fault = status; }
void mockRefuseLaunch(int status) { refuseLaunch = status; }
void mockBusy(int ms) { busyUntil = now() + ms; }
int mockContexts(void) { return contexts; }
int mockObjects(void) { return objects; }
int mockLaunches(void) { return launches; }
int mockGraphLaunches(void) { return graphLaunches; }

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuGetErrorName(int status, const char **name) { *name = status == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR"; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "Mock %d", device); return 0; }
int cuDeviceGetPCIBusId(char *id, int length, int device) { snprintf(id, length, "0000:3B:0%d.0", device); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = MEMORY_BYTES; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  static const int values[] = {[1] = 1024, [5] = 2147483647, [6] = 65535, [7] = 65535, [10] = 32, [13] = 1980000,
    [16] = 132, [38] = 52428800, [39] = 2048, [75] = 9, [76] = 0, [81] = 233472, [82] = 65536, [97] = 232448};
  *value = attribute == 75 ? 9 - device : values[attribute];
  return 0;
}
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = device + 1; contexts++; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { contexts--; return 0; }
int cuCtxSetCurrent(intptr_t context) { current = context; return 0; }
int cuCtxSynchronize(void) { INSIDE; return 0; }
int cuStreamCreate(void **stream, unsigned flags) { return make(stream, 1); }
int cuStreamDestroy_v2(void *stream) { return unmake(stream); }
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) { INSIDE; return 0; }
int cuEventCreate(void **event, unsigned flags) { return make(event, sizeof(double)); }
int cuEventDestroy_v2(void *event) { return unmake(event); }
int cuEventRecord(double *event, void *stream) { INSIDE; *event = busyUntil; return 0; }
int cuEventQuery(double *event) { INSIDE; return now() < *event ? 600 : 0; }
int cuEventElapsedTime(float *ms, void *start, void *end) { INSIDE; *ms = 1.5; return 0; }
int cuMemAlloc_v2(size_t **address, size_t bytes) {
  if (used + bytes > MEMORY_BYTES) return 2;
  int status = make((void **)address, bytes + 256);
  if (status == 0) { used += **address = bytes; *address += 32; }
  return status;
}
int cuMemFree_v2(size_t *address) { used -= address[-32]; return unmake(address - 32); }
int cuMemHostRegister_v2(void *address, size_t bytes, unsigned flags) { INSIDE; objects++; return 0; }
int cuMemHostUnregister(void *address) { return unmake(NULL); }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes, void *stream) { INSIDE; memcpy(to, from, bytes); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes, void *stream) { INSIDE; memcpy(to, from, bytes); return 0; }
int cuModuleLoadDataEx(void **module, const char *text, unsigned count, int *options, void **values) {
  if (strstr(text, ".entry slow")) usleep(100000);
  if (!strstr(text, ".entry broken")) return make(module, 1);
  strcpy(values[0], "line 1: syntax error");
  return 218;
}
int cuModuleUnload(void *module) { return unmake(module); }
int cuModuleGetFunction(void **function, void *module, const char *name) { INSIDE; *function = module; return 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { INSIDE; return 0; }
int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned one, unsigned also,
                   unsigned shared, void *stream, void **parameters, void **extra) {
  INSIDE;
  if (refuseLaunch) return refuseLaunch;
  launches++;
  run(workOf(parameters, x));
  return 0;
}
int cuGraphCreate(void **graph, unsigned flags) { return make(graph, sizeof(Graph)); }
int cuGraphDestroy(void *graph) { return unmake(graph); }
int cuGraphAddKernelNode(intptr_t *added, Graph *graph, intptr_t *after, size_t count, Node *node) {
  
  graph->nodes[graph->length] = workOf(node->parameters, node->grid[0]);
  *added = ++graph->length;
  return 0;
}
int cuGraphAddDependencies_v2(Graph *graph, intptr_t *from, intptr_t *to, void *kinds, size_t count) {
  for (size_t edge = 0; edge < count; edge++) graph->chained += from[edge] == edge + 1 && to[edge] == edge + 2;
  return 0;
}
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags) {
  if (graph->chained != graph->length - 1) return 1;
  int status = make((void **)executable, sizeof(Graph));
  if (status == 0) **executable = *graph;
  return status;
}
int cuGraphExecKernelNodeSetParams(Graph *graph, intptr_t added, Node *node) {
  graph->nodes[added - 1] = workOf(node->parameters, node->grid[0]);
  return 0;
}
int cuGraphExecDestroy(void *graph) { return unmake(graph); }
int cuGraphLaunch(Graph *graph, void *stream) {
  INSIDE;
  graphLaunches++;
  for (int node = 0; node < graph->length; node++) run(graph->nodes[node]);
  return 0;
}
