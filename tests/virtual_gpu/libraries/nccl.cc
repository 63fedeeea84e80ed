// Stands in for NCCL, between threads or processes. Quoted titles are from the "NCCL User Guide".
// Only non-blocking communicators are modelled. As with the real one, a collective whose peer has
// died never ends until it is aborted, connections take GPU memory when they are first used, and an
// abort waits for the other ranks on the same host.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <optional>
#include <random>
#include <set>

#include "tests/virtual_gpu/libraries/nccl_transport.h"
#include "tests/virtual_gpu/machine/machine.h"

namespace halfstep::virtual_gpu {
namespace {

constexpr size_t kConnectionBytes = 64 << 10;
constexpr int kAllPeers = -1;  // Stands for the connections that collectives use.

struct Communicator : Membership {
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() {
    munmap(seats.data(), kMaxRanks * sizeof(Seat));
    close(file);
  }

  // A rank locks one byte of the file until it aborts or dies. A frozen one keeps it.
  void Lock(int byte, int16_t type) const {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    while (fcntl(file, F_OFD_SETLKW, &range) != 0) Require(errno == EINTR, "cannot lock a seat");
  }

  std::string name;
  int file = -1;
  int device = 0;
  std::set<int> connected;  // Peers, or kAllPeers.
  Clock last_kernel{};
  // The call in progress. It is tried at each poll, and returns ncclInProgress until it is done.
  std::function<ncclResult_t(Machine&)> pending;
  cudaStream_t pending_stream = nullptr;
  ncclResult_t error = ncclSuccess;
  int64_t calls = 0;
};

// Under the machine's lock. Never destroyed, since an abort may go on while the process exits.
auto& communicators = *new std::map<ncclComm_t, std::shared_ptr<Communicator>>();
const char* last_error = "";

const std::shared_ptr<Communicator>& Find(ncclComm_t handle) {
  Require(communicators.contains(handle),
          "an NCCL communicator is used that was aborted, or never made");
  return communicators.at(handle);
}

// The error and its words are those of NCCL's src/include/alloc.h.
ncclResult_t ConnectTo(int peer, Communicator& communicator, Machine& machine) {
  if (communicator.connected.contains(peer)) return ncclSuccess;
  if (!machine.AllocateForLibrary(peer == kAllPeers ? "collective" : "send", communicator.device,
                                  kConnectionBytes)) {
    last_error = "Failed to CUDA calloc 65536 bytes";
    return ncclUnhandledCudaError;
  }
  communicator.connected.insert(peer);
  return ncclSuccess;
}

ncclResult_t Meet(Communicator& communicator, Machine& machine) {
  for (const Seat& seat : communicator.seats) {
    if (seat.device_plus_one == 0) return ncclInProgress;
  }
  shm_unlink(communicator.name.c_str());
  // "Creating a Communicator": two ranks may not use one GPU. NCCL's src/init.cc takes two GPUs to
  // be one if both their hosts' hashes and their bus ids are equal.
  const Seat& mine = communicator.seats[communicator.rank];
  const auto sharers = std::ranges::count_if(communicator.seats, [&](const Seat& seat) {
    return seat.device_plus_one == mine.device_plus_one && seat.host == mine.host;
  });
  if (sharers > 1) return ncclInvalidUsage;
  return Variable("NCCL_RUNTIME_CONNECT") == "0" ? ConnectTo(kAllPeers, communicator, machine)
                                                 : ncclSuccess;
}

// "Using multiple NCCL communicators concurrently".
void CheckOrder(const Communicator& communicator) {
  if (Variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1") return;
  for (const auto& [handle, other] : communicators) {
    Require(
        other->device != communicator.device ||
            std::ranges::equal(other->last_kernel, communicator.last_kernel, std::less_equal<>()),
        "two NCCL communicators' kernels on one GPU have no order, and may deadlock");
  }
}

std::vector<int> PeersOf(const Collective& /*collective*/) { return {kAllPeers}; }
std::vector<int> PeersOf(const Transfers& work) {
  std::vector<int> peers(work.transfers.size());
  std::ranges::transform(work.transfers, peers.begin(), &Transfers::Transfer::peer);
  return peers;
}

// Between ncclGroupStart and ncclGroupEnd.
struct Group {
  ncclComm_t handle = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfers::Transfer> transfers;
};
thread_local std::optional<Group> group;

ncclResult_t AddToGroup(Transfers::Transfer transfer, ncclDataType_t type, ncclComm_t handle,
                        cudaStream_t stream) {
  Require(group && type == ncclUint8 && transfer.peer >= 0 && transfer.peer < kMaxRanks &&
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
    const std::shared_ptr<Communicator>& own = Find(handle);
    for (const int peer : PeersOf(work)) {
      if (const ncclResult_t result = ConnectTo(peer, *own, gpu); result != ncclSuccess)
        return result;
    }
    Work collective = work;
    collective.communicator = own;
    gpu.Launch(stream, "an NCCL collective",
               [collective, &gpu](const Operation& operation) mutable {
                 return collective.Advance(gpu.memory, operation);
               });
    own->last_kernel = gpu.Find(stream).clock;
    CheckOrder(*own);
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
  const std::string wanted = Variable("VIRTUAL_GPU_NCCL_VERSION");
  *version = wanted.empty() ? NCCL_VERSION_CODE : std::stoi(wanted);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "unhandled error";
}
const char* ncclGetLastError(ncclComm_t /*handle*/) {
  const Machine::Access machine;
  return last_error;
}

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
  Require(config->blocking == 0 && size <= kMaxRanks,
          "a blocking or a large communicator is not modelled");
  const Machine::Access machine;
  auto communicator = std::make_shared<Communicator>();
  communicator->name = &id.internal[1];
  const int file = communicator->file =
      shm_open(communicator->name.c_str(), O_RDWR | O_CREAT, 0600);
  Require(file >= 0 && ftruncate(file, kMaxRanks * sizeof(Seat)) == 0,
          "an NCCL id is not one that ncclGetUniqueId made");
  communicator->seats = {static_cast<Seat*>(mmap(nullptr, kMaxRanks * sizeof(Seat),
                                                 PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)),
                         static_cast<size_t>(size)};
  communicator->rank = rank;
  communicator->device = Machine::current_device();
  Seat& seat = communicator->seats[rank];
  Require(seat.device_plus_one == 0, "two NCCL ranks have one number");
  communicator->Lock(rank, F_WRLCK);
  seat.process = getpid();
  seat.host = std::hash<std::string>()(Variable("NCCL_HOSTID"));
  seat.device_plus_one = communicator->device + 1;
  communicator->pending = [self = communicator.get()](Machine& gpu) { return Meet(*self, gpu); };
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

// In NCCL's src/proxy.cc the kernels stop first. The abort then joins a thread that serves the
// ranks on this host until each has closed its connection. Ranks in one process are not waited for
// here, so that a test can drive them all from one thread.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  std::shared_ptr<Communicator> communicator;
  {
    const Machine::Access machine;
    communicator = Find(handle);
    communicator->aborted = true;
    EndPending(*machine, *communicator);
    shm_unlink(communicator->name.c_str());
    communicators.erase(handle);
  }
  communicator->Lock(communicator->rank, F_UNLCK);
  const Seat& mine = communicator->seats[communicator->rank];
  for (int rank = 0; rank < std::ssize(communicator->seats); ++rank) {
    const Seat& seat = communicator->seats[rank];
    if (seat.device_plus_one != 0 && seat.host == mine.host && seat.process != mine.process)
      communicator->Lock(rank, F_RDLCK);
  }
  Machine::Access()->FreeForLibrary(communicator->device,
                                    communicator->connected.size() * kConnectionBytes);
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
  Require(type != ncclUint8 && reduction == ncclSum && root >= 0 && root < kMaxRanks,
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
  Require(type == ncclUint8 && root >= 0 && root < kMaxRanks, "this broadcast is not modelled");
  return Issue(handle, CollectiveOf({count, type, root, /*sums=*/false}, in, out), stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace halfstep::virtual_gpu
