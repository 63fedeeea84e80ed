// How the stand-in for NCCL moves data between ranks, through memory that they all map. Quoted
// titles are from the "NCCL User Guide".
#pragma once

#include <nccl.h>
#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <span>

#include "common/float16.h"
#include "tests/virtual_gpu/machine/memory.h"
#include "tests/virtual_gpu/machine/violation.h"

namespace halfstep::virtual_gpu {

inline constexpr int kMaxRanks = 8;
inline constexpr size_t kPieceBytes = 256 << 10;

struct Signature {
  size_t count;
  ncclDataType_t type;
  int root;  // -1 for an all-reduce.
  bool sums = true;

  size_t bytes() const {
    if (type == ncclFloat16 || type == ncclBfloat16) return 2 * count;
    return count * (type == ncclInt64 ? 8 : type == ncclFloat32 ? 4 : 1);
  }
  bool operator==(const Signature&) const = default;
};

// For sends from one rank to another, a piece at a time.
struct Mailbox {
  std::atomic<uint64_t> posted;
  std::atomic<uint64_t> collected;
  size_t message_bytes;
  std::array<std::byte, kPieceBytes> piece;
};

// What one rank shows the others. Data moves a piece at a time, numbered through all collectives.
struct Seat {
  std::atomic<int> device_plus_one;  // Written last.
  pid_t process;
  size_t host;  // A hash of NCCL_HOSTID.
  std::atomic<uint64_t> offered;
  std::atomic<uint64_t> taken;
  Signature signature;
  std::array<std::byte, kPieceBytes> piece;
  std::array<Mailbox, kMaxRanks> mailboxes;  // By the rank that is to receive.
};

// What a rank's kernels know of their communicator.
struct Membership {
  int rank = 0;
  std::span<Seat> seats;
  bool aborted = false;
};

// Each partial sum is rounded to the type, as it is on its way round a ring.
template <typename T, typename Add>
void AddInto(std::byte* sums, const std::byte* terms, size_t bytes, Add add) {
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    T sum{};
    T term{};
    std::memcpy(&sum, sums + at, sizeof(T));
    std::memcpy(&term, terms + at, sizeof(T));
    sum = add(sum, term);
    std::memcpy(sums + at, &sum, sizeof(T));
  }
}

inline void AddInto(ncclDataType_t type, std::byte* sums, const std::byte* terms, size_t bytes) {
  if (type == ncclInt64) return AddInto<uint64_t>(sums, terms, bytes, std::plus());
  if (type == ncclFloat32) return AddInto<float>(sums, terms, bytes, std::plus());
  AddInto<uint16_t>(sums, terms, bytes, [type](uint16_t a, uint16_t b) {
    return type == ncclFloat16 ? F16FromFloat(FloatFromF16(a) + FloatFromF16(b))
                               : BF16FromFloat(FloatFromBF16(a) + FloatFromBF16(b));
  });
}

struct Collective {
  std::shared_ptr<const Membership> communicator;
  Signature signature;
  const std::byte* in;
  std::byte* out;
  size_t done_bytes = 0;

  bool Advance(Memory& memory, const Operation& operation) {
    const std::span<Seat> seats = communicator->seats;
    Seat& mine = seats[communicator->rank];
    const bool is_root = signature.root == communicator->rank;
    const bool receives = signature.root < 0 || !signature.sums || is_root;
    while (done_bytes < signature.bytes() && !communicator->aborted) {
      const size_t bytes = std::min(kPieceBytes, signature.bytes() - done_bytes);
      const uint64_t piece = mine.taken + 1;
      if (mine.offered < piece) {
        if (std::ranges::any_of(seats, [&](const Seat& seat) { return seat.taken + 1 < piece; }))
          return false;
        if (signature.sums || signature.root == communicator->rank) {
          std::memcpy(mine.piece.data(), memory.Read(in + done_bytes, bytes, operation), bytes);
        }
        mine.signature = signature;
        mine.offered = piece;
      }
      if (std::ranges::any_of(seats, [&](const Seat& seat) { return seat.offered < piece; }))
        return false;
      Combine(receives ? memory.Write(out + done_bytes, bytes, operation) : nullptr, bytes);
      done_bytes += bytes;
      mine.taken = piece;
    }
    // As in NCCL's src/device/prims_ll.h, an aborted kernel stores whatever it has.
    if (const size_t left = signature.bytes() - done_bytes;
        left > 0 && receives && (signature.sums || !is_root)) {
      std::memset(memory.Write(out + done_bytes, left, operation), 0xff, left);
    }
    return true;
  }

  void Combine(std::byte* to, size_t bytes) const {
    const std::span<const Seat> seats = communicator->seats;
    for (const Seat& seat : seats) {
      // "Collective Operations": every rank must use the same count and type.
      Require(seat.signature == signature, "ranks issued different NCCL collectives");
    }
    if (to == nullptr) return;
    std::memcpy(to, seats[signature.sums ? 0 : signature.root].piece.data(), bytes);
    if (!signature.sums) return;
    for (const Seat& seat : seats.subspan(1)) AddInto(signature.type, to, seat.piece.data(), bytes);
  }
};

// "Point-to-point communication": a send ends only when its receive has taken all of it, and those
// of one group go on side by side.
struct Transfers {
  struct Transfer {
    bool sends;
    int peer;
    std::byte* data;
    size_t bytes;
    size_t done_bytes = 0;
  };

  std::shared_ptr<const Membership> communicator;
  std::vector<Transfer> transfers;

  bool Advance(Memory& memory, const Operation& operation) {
    bool ended = true;
    for (Transfer& transfer : transfers) ended = Move(transfer, memory, operation) && ended;
    return ended;
  }

  bool Move(Transfer& transfer, Memory& memory, const Operation& operation) const {
    const int rank = communicator->rank;
    Mailbox& box = transfer.sends ? communicator->seats[rank].mailboxes[transfer.peer]
                                  : communicator->seats[transfer.peer].mailboxes[rank];
    const size_t left = transfer.bytes - transfer.done_bytes;
    std::byte* at = transfer.data + transfer.done_bytes;
    if (communicator->aborted && !transfer.sends && left > 0)
      std::memset(memory.Write(at, left, operation), 0xff, left);
    if (communicator->aborted) return true;
    const bool is_full = box.posted != box.collected;
    if (left == 0) return !transfer.sends || !is_full;
    if (is_full == transfer.sends) return false;
    const size_t bytes = std::min(kPieceBytes, left);
    if (transfer.sends) {
      std::memcpy(box.piece.data(), memory.Read(at, bytes, operation), bytes);
      box.message_bytes = transfer.bytes;
      ++box.posted;
    } else {
      Require(box.message_bytes == transfer.bytes, "an NCCL send and its receive differ in size");
      std::memcpy(memory.Write(at, bytes, operation), box.piece.data(), bytes);
      ++box.collected;
    }
    transfer.done_bytes += bytes;
    return Move(transfer, memory, operation);
  }
};

}  // namespace halfstep::virtual_gpu
