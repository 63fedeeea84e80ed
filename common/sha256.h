#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/files.h"

struct evp_md_ctx_st;

namespace halfstep {

// Computes the SHA-256 of a stream of bytes. File transfers use this hash because every client has
// it.
class Sha256 {
 public:
  Sha256();

  // Appends `bytes` to the stream.
  void Add(std::string_view bytes);
  // Appends the first `bytes` bytes of `file` to the stream.
  Status Add(const File& file, int64_t bytes);
  // Returns the hash of the stream so far, as `sha256sum` prints it.
  std::string Hex() const;

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

// Reads `file` into `block`, from `offset` up to `end` but at most 1 MiB.
Status ReadBlock(const File& file, int64_t offset, int64_t end, std::string& block);

// Returns the hidden file in which a copy to `path` gathers until it is whole.
inline Path PartialPath(const Path& path) {
  Sha256 name;  // A hash, since the name may be as long as one can be.
  name.Add(path.filename().string());
  return path.parent_path() / (".halfstep-" + name.Hex().substr(0, 16) + ".partial");
}

}  // namespace halfstep
