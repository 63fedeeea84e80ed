#include "tests/virtual_gpu/machine/traffic.h"

#include <algorithm>
#include <map>
#include <set>

namespace halfstep::virtual_gpu {
namespace {

constexpr size_t kSectorBytes = 32;
constexpr int64_t kLineBytes = 128;
constexpr size_t kCacheBytes = 128 << 10;
constexpr size_t kBanks = 32;
constexpr size_t kBankBytes = 4;

}  // namespace

void Traffic::BeginKernel() {
  cached_.clear();
  places_.clear();
}

void Traffic::Note(Kind kind, uint64_t address, size_t bytes) {
  accesses_[kind].push_back({address, bytes});
}

void Traffic::EndInstruction(Counters& counters) {
  for (const Kind kind : {kRead, kWrite}) CountGlobal(kind, counters);
  CountShared(counters);
  for (std::vector<Access>& list : accesses_) list.clear();
}

bool Traffic::Cache(uint64_t sector) {
  const auto [place, fresh] = places_.try_emplace(sector);
  if (!fresh) cached_.erase(place->second);
  place->second = cached_.insert(cached_.begin(), sector);
  if (cached_.size() > kCacheBytes / kSectorBytes) {
    places_.erase(cached_.back());
    cached_.pop_back();
  }
  return !fresh;
}

void Traffic::CountGlobal(Kind kind, Counters& counters) {
  std::map<uint64_t, int64_t> wide_bytes;  // By line.
  for (const Access& access : accesses_[kind]) {
    if (access.bytes == 16) wide_bytes[access.address / kLineBytes] += 16;
    // A sector that is written in parts goes to memory once, so writes have entries of their own.
    if (!Cache(2 * (access.address / kSectorBytes) + kind)) counters.bytes_moved += kSectorBytes;
  }
  for (const auto& [line, bytes] : wide_bytes)
    counters.bytes_coalesced += 2 * bytes >= kLineBytes ? bytes : 0;
}

void Traffic::CountShared(Counters& counters) const {
  const std::vector<Access>& all = accesses_[kShared];
  // The lanes are served in groups that ask for as many bytes as the banks have together.
  for (size_t next = 0; next < all.size();) {
    const size_t lanes = kBanks * kBankBytes / std::max(kBankBytes, all[next].bytes);
    std::array<std::set<uint64_t>, kBanks> words;
    for (const size_t end = std::min(all.size(), next + lanes); next < end; ++next) {
      for (uint64_t byte = 0; byte < all[next].bytes; byte += kBankBytes) {
        const uint64_t word = (all[next].address + byte) / kBankBytes;
        words[word % kBanks].insert(word);
      }
    }
    counters.bank_conflicts +=
        std::ssize(std::ranges::max(words, {}, &std::set<uint64_t>::size)) - 1;
  }
}

}  // namespace halfstep::virtual_gpu
