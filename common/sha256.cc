#include "common/sha256.h"

#include <absl/strings/escaping.h>
#include <openssl/evp.h>

#include <algorithm>

namespace halfstep {

Sha256::Sha256() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  HS_CHECK(state_ != nullptr && EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) == 1);
}

void Sha256::Add(std::string_view bytes) {
  HS_CHECK(EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()) == 1);
}

Status Sha256::Add(const File& file, int64_t bytes) {
  std::string block;
  for (int64_t offset = 0; offset < bytes; offset += std::ssize(block)) {
    HS_RETURN_IF_ERROR(ReadBlock(file, offset, bytes, block));
    Add(block);
  }
  return OkStatus();
}

std::string Sha256::Hex() const {
  const Sha256 copy;
  std::string digest(32, '\0');
  HS_CHECK(EVP_MD_CTX_copy_ex(copy.state_.get(), state_.get()) == 1 &&
           EVP_DigestFinal_ex(copy.state_.get(), reinterpret_cast<unsigned char*>(digest.data()),
                              nullptr) == 1);
  return absl::BytesToHexString(digest);
}

Status ReadBlock(const File& file, int64_t offset, int64_t end, std::string& block) {
  block.resize(std::min<int64_t>(1 << 20, end - offset));
  return file.ReadAt(offset, std::as_writable_bytes(std::span(block)));
}

}  // namespace halfstep
