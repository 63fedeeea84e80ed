// A profiler that only prints NVTX's ranges. Name it in NVTX_INJECTION64_PATH.

#define NVTX_NO_IMPL
#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

namespace {

int Push(const char* name) {
  fmt::print(stderr, "<{}", name);
  return 0;
}

int Pop() {
  fmt::print(stderr, ">\n");
  return 0;
}

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(&Push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(&Pop);
  return 1;
}
