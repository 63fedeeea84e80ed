// Stands in for NCCL, between threads or processes, through shared memory. As with the real one, a
// collective whose peer has died never ends until it is aborted. Quoted titles are from the "NCCL
// User Guide". Only non-blocking communicators are modelled.

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <random>
#include <span>

#include "common/float16.h"
#include "tests/virtual_gpu/machine/machine.h"
#include "tests/virtual_gpu/machine/violation.h"

namespace halfstep::virtual_gpu {
namespace {

constexpr int kMostRanks = 8;
constexpr size_t kPieceBytes = 256 << 10;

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
  std::atomic<int> device_plus_one;
  std::atomic<uint64_t> offered;
  std::atomic<uint64_t> taken;
  Signature signature;
  std::array<std::byte, kPieceBytes> piece;
  std::array<Mailbox, kMostRanks> mailboxes;  // By the rank that is to receive.
};

struct Communicator {
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { munmap(seats.data(), kMostRanks * sizeof(Seat)); }

  std::string name;
  int rank = 0;
  int device = 0;
  std::span<Seat> seats;
  // The call in progress. It is tried at each poll, and returns ncclInProgress until it is done.
  std::function<ncclResult_t(Machine&)> pending;
  cudaStream_t pending_stream = nullptr;
  ncclResult_t error = ncclSuccess;
  int64_t calls = 0;
  bool aborted = false;
};

std::map<ncclComm_t, std::shared_ptr<Communicator>> communicators;  // Under the machine's lock.

const std::shared_ptr<Communicator>& Find(ncclComm_t handle) {
  Require(communicators.contains(handle),
          "an NCCL communicator is used that was aborted, or never made");
  return communicators.at(handle);
}

ncclResult_t Meet(const Communicator& communicator) {
  for (const Seat& seat : communicator.seats) {
    if (seat.device_plus_one == 0) return ncclInProgress;
  }
  shm_unlink(communicator.name.c_str());
  // "Creating a Communicator": two ranks may not use one GPU.
  const auto sharers = std::ranges::count_if(communicator.seats, [&](const Seat& seat) {
    return seat.device_plus_one == communicator.device + 1;
  });
  return sharers > 1 ? ncclInvalidUsage : ncclSuccess;
}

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

void AddInto(ncclDataType_t type, std::byte* sums, const std::byte* terms, size_t bytes) {
  if (type == ncclInt64) return AddInto<uint64_t>(sums, terms, bytes, std::plus());
  if (type == ncclFloat32) return AddInto<float>(sums, terms, bytes, std::plus());
  AddInto<uint16_t>(sums, terms, bytes, [type](uint16_t a, uint16_t b) {
    return type == ncclFloat16 ? F16FromFloat(FloatFromF16(a) + FloatFromF16(b))
                               : BF16FromFloat(FloatFromBF16(a) + FloatFromBF16(b));
  });
}

struct Collective {
  std::shared_ptr<Communicator> communicator;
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

  std::shared_ptr<Communicator> communicator;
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

// Between ncclGroupStart and ncclGroupEnd.
struct Group {
  ncclComm_t handle = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfers::Transfer> transfers;
};
thread_local std::optional<Group> group;

ncclResult_t AddToGroup(Transfers::Transfer transfer, ncclDataType_t type, ncclComm_t handle,
                        cudaStream_t stream) {
  Require(group && type == ncclUint8 && transfer.peer >= 0 && transfer.peer < kMostRanks &&
              (group->transfers.empty() || (group->handle == handle && group->stream == stream)),
          "this send or receive is not modelled");
  group->handle = handle;
  group->stream = stream;
  group->transfers.push_back(transfer);
  return ncclSuccess;
}

Collective CollectiveOf(Signature signature, const void* in, void* out) {
  return {nullptr, signature, static_cast<const std::byte*>(in), static_cast<std::byte*>(out)};
}

// Every other call is left in progress for two polls, and only then reaches its stream.
template <typename Work>
ncclResult_t Issue(ncclComm_t handle, const Work& work, cudaStream_t stream) {
  const Machine::Access machine;
  const std::shared_ptr<Communicator>& communicator = Find(handle);
  // "ncclCommGetAsyncError": the state must be ncclSuccess before the next operation.
  Require(!communicator->pending && communicator->error == ncclSuccess,
          "an NCCL call is made before the last has succeeded");
  Require(machine->Find(stream).device == communicator->device,
          "an NCCL call is given another GPU's stream");
  if (machine->sticky_error != cudaSuccess) return ncclUnhandledCudaError;
  const auto launch = [=](Machine& gpu) {
    Work collective = work;
    collective.communicator = Find(handle);
    gpu.Launch(stream, "an NCCL collective",
               [collective, &gpu](const Operation& operation) mutable {
                 return collective.Advance(gpu.memory, operation);
               });
    return ncclSuccess;
  };
  if (communicator->calls++ % 2 == 1) return launch(*machine);
  ++machine->Find(communicator->pending_stream = stream).calls_in_progress;
  communicator->pending = [launch, polls = 0](Machine& gpu) mutable {
    return ++polls < 2 ? ncclInProgress : launch(gpu);
  };
  return ncclInProgress;
}

void EndPending(Machine& machine, Communicator& communicator) {
  communicator.pending = nullptr;
  if (communicator.pending_stream != nullptr)
    --machine.Find(std::exchange(communicator.pending_stream, nullptr)).calls_in_progress;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "unhandled error";
}
const char* ncclGetLastError(ncclComm_t /*handle*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  // The real one has zeros in it too, so it cannot be passed on as a C string.
  *id = {};
  fmt::format("/halfstep-virtual-nccl-{}-{}", getpid(), std::random_device()())
      .copy(&id->internal[1], sizeof(id->internal) - 2);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  // "ncclConfig_t" must start from NCCL_CONFIG_INITIALIZER.
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  if (config->magic != fresh.magic || rank < 0 || rank >= size) return ncclInvalidArgument;
  Require(config->blocking == 0 && size <= kMostRanks,
          "a blocking or a large communicator is not modelled");
  const Machine::Access machine;
  auto communicator = std::make_shared<Communicator>();
  communicator->name = &id.internal[1];
  const int file = shm_open(communicator->name.c_str(), O_RDWR | O_CREAT, 0600);
  Require(file >= 0 && ftruncate(file, kMostRanks * sizeof(Seat)) == 0,
          "an NCCL id is not one that ncclGetUniqueId made");
  communicator->seats = {static_cast<Seat*>(mmap(nullptr, kMostRanks * sizeof(Seat),
                                                 PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)),
                         static_cast<size_t>(size)};
  close(file);
  communicator->rank = rank;
  communicator->device = Machine::current_device();
  Require(communicator->seats[rank].device_plus_one.exchange(communicator->device + 1) == 0,
          "two NCCL ranks have one number");
  communicator->pending = [self = communicator.get()](Machine& /*gpu*/) { return Meet(*self); };
  communicators[*handle = reinterpret_cast<ncclComm_t>(communicator.get())] = communicator;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Machine::Access machine;
  Communicator& communicator = *Find(handle);
  if (communicator.pending) {
    communicator.error = communicator.pending(*machine);
    if (communicator.error != ncclInProgress) EndPending(*machine, communicator);
  }
  *state = communicator.error;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const Machine::Access machine;
  Communicator& communicator = *Find(handle);
  communicator.aborted = true;
  EndPending(*machine, communicator);
  shm_unlink(communicator.name.c_str());
  communicators.erase(handle);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t handle, cudaStream_t stream) {
  Require(
      (type == ncclFloat32 || type == ncclFloat16 || type == ncclBfloat16 || type == ncclInt64) &&
          reduction == ncclSum,
      "this all-reduce is not modelled");
  return Issue(handle, CollectiveOf({count, type, -1}, in, out), stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t handle, cudaStream_t stream) {
  Require(type != ncclUint8 && reduction == ncclSum && root >= 0 && root < kMostRanks,
          "this reduce is not modelled");
  return Issue(handle, CollectiveOf({count, type, root}, in, out), stream);
}

ncclResult_t ncclGroupStart() {
  Require(!group, "groups within groups are not modelled");
  group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return AddToGroup({true, peer, static_cast<std::byte*>(const_cast<void*>(in)), count}, type,
                    handle, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return AddToGroup({false, peer, static_cast<std::byte*>(out), count}, type, handle, stream);
}

ncclResult_t ncclGroupEnd() {
  Require(group.has_value(), "an NCCL group ends that has not begun");
  const Group ended = *std::exchange(group, std::nullopt);
  return ended.transfers.empty()
             ? ncclSuccess
             : Issue(ended.handle, Transfers{nullptr, ended.transfers}, ended.stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  Require(type == ncclUint8 && root >= 0 && root < kMostRanks, "this broadcast is not modelled");
  return Issue(handle, CollectiveOf({count, type, root, /*sums=*/false}, in, out), stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace halfstep::virtual_gpu
