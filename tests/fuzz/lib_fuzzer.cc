// The same targets for libFuzzer. Its last argument is a corpus folder that is named after a
// target.

#include "common/files.h"
#include "tests/fuzz/targets.h"

namespace halfstep::fuzz {
namespace {

const Target* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const Path corpus = (*argv)[*argc - 1];
  for (const Target& target : Targets()) {
    if (corpus.filename() == target.name) chosen = &target;
  }
  HS_CHECK(chosen != nullptr && MakeFolders(corpus).ok());
  for (int number = 0; const std::string& example : chosen->examples())
    HS_CHECK(WriteFileAtomically(corpus / fmt::format("example-{}", ++number), example).ok());
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  chosen->run({data, size});
  return 0;
}

}  // namespace halfstep::fuzz
