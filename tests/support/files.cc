#include "tests/support/files.h"

#include <cstdlib>

#include "tests/support/status.h"

namespace halfstep::testing {

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "halfstep-XXXXXX";
  HS_CHECK(mkdtemp(name.data()) != nullptr);
  path_ = name;
}

Path TemporaryFolder::Write(const Path& name, std::string_view content) const {
  Must(MakeFolders((path_ / name).parent_path()));
  Must(Must(File::Create(path_ / name)).Write(content));
  return path_ / name;
}

std::string TemporaryFolder::Read(const Path& name) const {
  return Must(ReadFile(path_ / name, 1 << 30));
}

Path Fixtures() {
  return Must(RealPath(Must(RealPath("/proc/self/exe")).parent_path() / "../fixtures"));
}

}  // namespace halfstep::testing
