#include "worker/engine/back_ends.h"

#include <absl/strings/numbers.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <mutex>
#include <optional>
#include <set>

#include "common/files.h"
#include "common/process/log.h"
#include "common/process/process.h"
#include "common/text.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/module.h"
#include "worker/collectives/gloo_communicator.h"
#include "worker/collectives/host_staging.h"
#include "worker/collectives/nccl_module.h"
#include "worker/collectives/nccl_settings.h"

namespace halfstep {
namespace {

// A module stays loaded for the life of the process.
template <typename Module>
StatusOr<const Module*> Load(const char* file, const char* symbol, const char* what) {
  HS_ASSIGN_OR_RETURN(const Path modules, SiblingProgram(HALFSTEP_MODULES));
  const Path path = (modules / file).lexically_normal();
  if (std::error_code error; !std::filesystem::exists(path, error)) {
    return Error(StatusCode::kNotFound, "Halfstep was built without {}", what);
  }
  void* library = dlopen(path.c_str(), RTLD_NOW);
  const void* module = library == nullptr ? nullptr : dlsym(library, symbol);
  if (module == nullptr)
    return Error(StatusCode::kUnavailable, "{} cannot be loaded: {}", what, dlerror());
  return static_cast<const Module*>(module);
}

StatusOr<const cuda::Module*> Cuda() {
  return Load<cuda::Module>("libhalfstep_cuda.so", "kHalfstepCuda", "CUDA");
}
StatusOr<const NcclModule*> Nccl() {
  HS_ASSIGN_OR_RETURN(const NcclModule* nccl,
                      Load<NcclModule>("libhalfstep_nccl.so", "kHalfstepNccl", "NCCL"));
  HS_RETURN_IF_ERROR(CheckNcclVersion(nccl->version()));
  return nccl;
}

// Loading CUDA's libraries takes hundreds of megabytes, so `auto` first looks for their driver.
Status CheckDriver() {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) return OkStatus();
  return absl::NotFoundError("no NVIDIA driver was found");
}

StatusOr<std::unique_ptr<Backend>> OpenGpu(std::optional<int> ordinal, int local_rank) {
  static std::once_flag once;
  std::call_once(once, &SetNcclDefaults);
  HS_ASSIGN_OR_RETURN(const int count, CountGpus());
  if (ordinal >= count)
    return Invalid("there is no GPU {}: this machine has {}; they count from 0", *ordinal,
                   Count(count, "GPU"));
  return (*Cuda())->open(ordinal.value_or(local_rank % count));
}

StatusOr<OpenedDevice> ChooseDevice(const DeviceRequest& request) {
  StatusOr<std::unique_ptr<Backend>> gpu =
      CheckDriver().ok() ? OpenGpu(std::nullopt, request.local_rank) : CheckDriver();
  if (gpu.ok()) return OpenedDevice{std::make_unique<Device>(*std::move(gpu)), "a GPU is usable"};
  // On the CPU, a job that was meant for this GPU would run a hundred times slower.
  if (!absl::IsNotFound(gpu.status())) {
    return Error(
        StatusCode::kUnavailable,
        "this machine has an NVIDIA driver, but its GPU cannot be used: {}; to train on the "
        "CPU instead, pass --device cpu",
        Message(gpu.status()));
  }
  return OpenedDevice{std::make_unique<Device>(cpu::MakeBackend(request.threads)),
                      Message(gpu.status())};
}

StatusOr<OpenedDevice> OpenNamedDevice(const DeviceRequest& request) {
  const std::string name = Lowercase(request.name);
  if (name == "auto") return ChooseDevice(request);
  if (name == "cpu")
    return OpenedDevice{std::make_unique<Device>(cpu::MakeBackend(request.threads))};
  int ordinal = 0;
  if (name != "cuda" &&
      !(name.starts_with("cuda:") && absl::SimpleAtoi(name.substr(5), &ordinal) && ordinal >= 0)) {
    return Invalid("--device is \"{}\", but must be auto, cpu, cuda or cuda:N", request.name);
  }
  StatusOr<std::unique_ptr<Backend>> gpu =
      OpenGpu(name == "cuda" ? std::nullopt : std::optional(ordinal), request.local_rank);
  HS_RETURN_IF_ERROR(Annotate(gpu.status(), "--device " + name));
  return OpenedDevice{std::make_unique<Device>(*std::move(gpu))};
}

// Sets this rank's value for a key, and returns the different values that the ranks have set.
StatusOr<std::set<std::string>> Pool(Rendezvous& rendezvous, const std::string& key,
                                     const std::string& value, int rank, int size) {
  rendezvous.Set(fmt::format("{}/{}", key, rank), value);
  std::set<std::string> values;
  for (int peer = 0; peer < size; ++peer) {
    HS_ASSIGN_OR_RETURN(std::string found, rendezvous.Get(fmt::format("{}/{}", key, peer)));
    values.insert(std::move(found));
  }
  return values;
}

// Empty if they can all use NCCL. Every member comes to the same answer.
StatusOr<std::string> WhyNotNccl(const Device& device, Rendezvous& rendezvous, int rank, int size) {
  const StatusOr<std::string> version = NcclVersion();
  // NCCL takes ranks with different NCCL_HOSTIDs to be on different machines, even on one card.
  const char* host_id = std::getenv("NCCL_HOSTID");
  const std::string card = device.traits().identity + (host_id == nullptr ? "" : host_id);
  HS_ASSIGN_OR_RETURN(const auto cards, Pool(rendezvous, "gpu", card, rank, size));
  HS_ASSIGN_OR_RETURN(const auto versions,
                      Pool(rendezvous, "nccl", version.value_or(""), rank, size));
  if (!version.ok()) return Message(version.status());
  if (versions.contains("")) return "another worker has no NCCL, or one that is too old";
  if (versions.size() > 1)
    return fmt::format("workers have different versions of NCCL: {}", fmt::join(versions, " and "));
  return std::ssize(cards) < size ? "workers share a GPU" : "";
}

}  // namespace

StatusOr<int> CountGpus() {
  HS_ASSIGN_OR_RETURN(const cuda::Module* cuda, Cuda());
  return cuda->count_devices();
}

StatusOr<std::string> NcclVersion() {
  HS_ASSIGN_OR_RETURN(const NcclModule* nccl, Nccl());
  return NcclVersionText(nccl->version());
}

StatusOr<OpenedDevice> OpenDevice(const DeviceRequest& request) {
  HS_ASSIGN_OR_RETURN(OpenedDevice opened, OpenNamedDevice(request));
  opened.device->set_limit_bytes(request.memory_limit_bytes);
  return opened;
}

StatusOr<std::unique_ptr<Communicator>> Connect(Device& device,
                                                const std::shared_ptr<Rendezvous>& rendezvous,
                                                int rank, int size, const std::string& host) {
  if (size == 1) return std::make_unique<SoloCommunicator>();
  if (device.traits().kind == "cpu")
    return ConnectGloo(*rendezvous, rank, size, host, cpu::MakeBackend(1));
  HS_ASSIGN_OR_RETURN(const std::string obstacle, WhyNotNccl(device, *rendezvous, rank, size));
  if (obstacle.empty()) {
    Log(Severity::kInfo, "exchanging gradients over NCCL");
    device.Trim();  // NCCL allocates its own buffers.
    return (*Nccl())->connect(device.backend(), rendezvous, rank, size);
  }
  device.backend().NoteSlowPath(
      "exchanging gradients through host memory and Gloo, which is much slower than NCCL, "
      "because " +
      obstacle);
  HS_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> gloo,
                      ConnectGloo(*rendezvous, rank, size, host, cpu::MakeBackend(1)));
  return StageThroughHost(device, std::move(gloo));
}

}  // namespace halfstep
