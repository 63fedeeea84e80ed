#pragma once

#include <vector>

#include "common/checked_file.h"
#include "common/checksum.h"
#include "worker/data/examples.h"
#include "worker/data/progress.h"

namespace halfstep {

// A text file whose bytes are its tokens, read in place. A byte order mark and the CR of each CRLF
// are left out, so the text is the same whichever system saved it.
class ByteText final : public TokenStream {
 public:
  // Reads `file` once, to index it and to add its tokens to `checksum`. Refuses a file that has a
  // byte which is not below `vocabulary`. Returns null, and leaves `checksum` as it was, if the
  // text needs more decoding than this class does.
  static StatusOr<std::unique_ptr<TokenStream>> Open(File file, int64_t vocabulary,
                                                     Checksum& checksum, LoadProgress& progress);

  int64_t size() const override { return size_; }
  Status Read(int64_t first, std::span<int32_t> out) const override;
  SampleLocation Locate(int64_t token) const override {
    return {file_.path(), OffsetOf(token).value_or(0)};
  }

 private:
  // Returns false at a byte order mark that starts a line.
  StatusOr<bool> Index(Checksum& checksum, LoadProgress& progress);
  StatusOr<int64_t> OffsetOf(int64_t token) const;

  CheckedFile file_;
  int64_t start_ = 0;  // After the byte order mark.
  int64_t size_ = 0;
  int64_t vocabulary_ = 0;
  // For each block of the file, the tokens before it. Empty if the file has no CRLF.
  std::vector<int64_t> tokens_before_;
};

}  // namespace halfstep
