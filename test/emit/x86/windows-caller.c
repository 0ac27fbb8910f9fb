/* Calls a kernel by the Windows x64 convention, with a known value in every register that it has to keep. */
#include <stdint.h>

typedef void __attribute__((ms_abi)) kernel(intptr_t block, intptr_t task, intptr_t thread);
typedef long long pair __attribute__((vector_size(16)));

#define GENERAL(X) X(rbx) X(rsi) X(rdi) X(r12) X(r13) X(r14) X(r15)
#define VECTORS(X) X(xmm6) X(xmm7) X(xmm8) X(xmm9) X(xmm10) X(xmm11) X(xmm12) X(xmm13) X(xmm14) X(xmm15)

#define SET_GENERAL(name) register long long name asm(#name) = ++mark; asm volatile("" : "+r"(name));
#define SET_VECTOR(name) register pair name asm(#name) = {++mark, -1}; asm volatile("" : "+x"(name));
#define CHECK_GENERAL(name) asm volatile("" : "+r"(name)); changed += name != ++mark;
#define CHECK_VECTOR(name) asm volatile("" : "+x"(name)); changed += name[0] != ++mark || name[1] != -1;

int registers_changed(kernel *entry, intptr_t block, intptr_t task) {
  long long mark = 0;
  int changed = 0;
  GENERAL(SET_GENERAL) VECTORS(SET_VECTOR)
  entry(block, task, 0);
  mark = 0;
  GENERAL(CHECK_GENERAL) VECTORS(CHECK_VECTOR)
  return changed;
}
