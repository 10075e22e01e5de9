// Prints the ranges that a program marks. It stands in for a profiler: NVTX loads it by
// NVTX_INJECTION64_PATH, and for ROCTX it is preloaded.
#include <cstdio>

#include "seamops/config.h"
#include "seamops/core.h"

extern "C" {

SEAMOPS_API int roctxRangePushA(const char* name) { return std::printf("<%s>", name); }
SEAMOPS_API int roctxRangePop() { return std::printf("</>"); }
}

#ifdef SEAMOPS_WITH_CUDA
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

extern "C" SEAMOPS_API int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(roctxRangePushA);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(roctxRangePop);
  return 1;
}
#endif
