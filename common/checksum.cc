#include "common/checksum.h"

#include <xxhash.h>

#include <algorithm>
#include <vector>

namespace halfstep {

Checksum::Checksum()
    : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  HS_CHECK(XXH3_64bits_reset(state_.get()) == XXH_OK);
}

Checksum Checksum::Fork() const {
  Checksum fork;
  XXH3_copyState(fork.state_.get(), state_.get());
  return fork;
}

void Checksum::Add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Checksum::Hex() const {
  return fmt::format("{:016x}", XXH3_64bits_digest(state_.get()));
}

std::string ChecksumOf(std::string_view bytes) {
  Checksum checksum;
  checksum.Add(std::as_bytes(std::span(bytes)));
  return checksum.Hex();
}

StatusOr<std::string> ChecksumOf(const File& file, const std::function<void()>& on_block) {
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  Checksum checksum;
  std::vector<std::byte> buffer(1 << 20);
  for (int64_t offset = 0; offset < size; offset += std::ssize(buffer)) {
    const std::span block = std::span(buffer).first(std::min(std::ssize(buffer), size - offset));
    HS_RETURN_IF_ERROR(file.ReadAt(offset, block));
    checksum.Add(block);
    if (on_block) on_block();
  }
  return checksum.Hex();
}

}  // namespace halfstep
