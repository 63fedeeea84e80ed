#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/files.h"

struct evp_md_ctx_st;

namespace halfstep {

// For what crosses the network, since every client has it.
class Sha256 {
 public:
  Sha256();

  void Add(std::string_view bytes);
  // Adds the file's first bytes.
  Status Add(const File& file, int64_t bytes);
  // Of what was added so far, as `sha256sum` prints it.
  std::string Hex() const;

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

// Reads a block of a file into `block`: from `offset`, up to 1 MiB or to `end`.
Status ReadBlock(const File& file, int64_t offset, int64_t end, std::string& block);

// Where a copy to `path` gathers until it is whole.
inline Path PartialPath(const Path& path) {
  Sha256 name;  // A hash, since the name may be as long as one can be.
  name.Add(path.filename().string());
  return path.parent_path() / (".halfstep-" + name.Hex().substr(0, 16) + ".partial");
}

}  // namespace halfstep
