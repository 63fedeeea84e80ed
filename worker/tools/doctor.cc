#include "worker/tools/doctor.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#include <csignal>
#include <cstdlib>
#include <random>
#include <set>

#include "common/files.h"
#include "common/spec/json.h"
#include "common/text.h"
#include "worker/tools/self_test.h"

namespace halfstep {
namespace {

using Finding = StatusOr<std::string>;

constexpr double kEnoughSharedMemoryBytes = 1 << 30;

template <typename... Args>
Status Problem(fmt::format_string<Args...> format, Args&&... args) {
  return Error(StatusCode::kFailedPrecondition, format, std::forward<Args>(args)...);
}

Finding SharedMemory() {
  struct statvfs info{};
  if (statvfs("/dev/shm", &info) != 0) return ErrnoError("NCCL needs /dev/shm");
  const double free = static_cast<double>(info.f_bavail) * static_cast<double>(info.f_frsize);
  if (free >= kEnoughSharedMemoryBytes) return FormatBytes(free) + " free";
  return Problem(
      "only {} free, and NCCL may need 1 GiB; give Docker --shm-size=1g, or mount an emptyDir with "
      "`medium: Memory` there",
      FormatBytes(free));
}

Finding LockedMemory() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return "unlimited";
  return Problem(
      "limited to {}, which breaks NCCL over RDMA; use `ulimit -l unlimited`, or give Docker "
      "--ulimit memlock=-1",
      FormatBytes(static_cast<double>(limit.rlim_cur)));
}

// NCCL_SOCKET_IFNAME lists prefixes. A leading ^ turns it into what to leave out, and = into whole
// names.
bool Selects(std::string_view filter, const std::string& name) {
  const bool excludes = filter.starts_with('^');
  filter.remove_prefix(excludes ? 1 : 0);
  const bool exact = filter.starts_with('=');
  const std::vector<std::string> entries =
      absl::StrSplit(std::string(filter.substr(exact ? 1 : 0)), ',');
  return excludes != std::ranges::any_of(entries, [&](const std::string& entry) {
           return exact ? name == entry : name.starts_with(entry);
         });
}

Finding Interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return ErrnoError("cannot list them");
  std::set<std::string> names;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if ((entry->ifa_flags & IFF_UP) != 0 && (family == AF_INET || family == AF_INET6))
      names.insert(entry->ifa_name);
  }
  freeifaddrs(first);
  const std::string all = fmt::format("{}", fmt::join(names, ", "));
  const char* variable = std::getenv("NCCL_SOCKET_IFNAME");
  const std::string filter = variable == nullptr ? "" : variable;
  std::erase_if(names, [&](const std::string& name) {
    return !Selects(filter.empty() ? "^lo,docker" : filter, name);
  });
  if (!filter.empty() && names.empty())
    return Problem("NCCL_SOCKET_IFNAME is {}, which matches none of {}", filter, all);
  if (filter.empty() && names.size() > 1) {
    return Problem(
        "NCCL will choose among {}; if it hangs, set NCCL_SOCKET_IFNAME to the one that reaches "
        "the other "
        "machines",
        fmt::join(names, ", "));
  }
  return names.empty() ? "only " + all : fmt::format("{}", fmt::join(names, ", "));
}

v1::CheckResult Judge(const std::string& check, const Finding& finding, const char* severity) {
  v1::CheckResult result;
  result.set_check(check);
  result.set_result(finding.ok() ? "ok" : severity);
  result.set_detail(Printable(finding.ok() ? *finding : Message(finding.status())));
  return result;
}

std::vector<v1::CheckResult> CheckHost(bool on_gpu) {
  // These matter to NCCL alone.
  const char* severity = on_gpu ? "warn" : "note";
  std::vector results = {Judge("/dev/shm", SharedMemory(), severity),
                         Judge("memlock", LockedMemory(), severity),
                         Judge("interface", Interfaces(), severity)};
  if (on_gpu) results.insert(results.begin(), Judge("NCCL", NcclVersion(), "warn"));
  return results;
}

// Each rank writes a file, and looks for its neighbour's.
Finding SharedVolume(const worker::v1::ProbeTask& task, Rendezvous& rendezvous) {
  const Path own = Path(task.volume()) / fmt::format(".doctor-{:x}", std::random_device()());
  const Status written = File::Create(own).status();
  const int next = (task.rank() + 1) % task.size();
  const int previous = (task.rank() + task.size() - 1) % task.size();
  rendezvous.Set(fmt::format("file/{}", task.rank()), written.ok() ? own.string() : task.volume());
  std::error_code error;
  const bool shared =
      std::filesystem::exists(rendezvous.Get(fmt::format("file/{}", next)).value_or(""), error);
  rendezvous.Set(fmt::format("seen/{}", task.rank()), "");
  rendezvous.Get(fmt::format("seen/{}", previous)).IgnoreError();
  RemoveTree(own).IgnoreError();
  HS_RETURN_IF_ERROR(written);
  if (!shared)
    return Problem("it does not see what rank {} wrote in {}; all must mount one volume there",
                   next, task.volume());
  HS_ASSIGN_OR_RETURN(const int64_t free, FreeBytes(task.volume()));
  return fmt::format("{} is writable, with {} free", task.volume(),
                     FormatBytes(static_cast<double>(free)));
}

class Doctor {
 public:
  explicit Doctor(bool json) : json_(json) {}

  Status DiagnoseAttempt(const DeviceRequest& request) {
    StatusOr<OpenedDevice> first = OpenDevice(request);
    if (absl::IsInvalidArgument(first.status())) return first.status();
    const bool on_gpu = first.ok() && first->device->traits().kind == "cuda";
    if (!first.ok()) Note("driver", first.status(), "fail");
    if (first.ok() && !on_gpu && !first->reason.empty())
      Note("driver", Problem("{}, so workers use the CPU", first->reason), "warn");
    if (first.ok()) OpenDevices(request, *std::move(first));
    for (const v1::CheckResult& result : CheckHost(on_gpu)) Print(result);
    if (!devices_.empty()) TestDevices(request);
    return failures_ == 0 ? OkStatus() : Problem("{} failed", Count(failures_, "check"));
  }

 private:
  void Note(const std::string& check, const Finding& finding, const char* severity) {
    Print(Judge(check, finding, severity));
  }

  void Print(const v1::CheckResult& found) {
    failures_ += found.result() == "fail" ? 1 : 0;
    const std::string line =
        json_ ? Dump(ToJson(found))
              : fmt::format("{:<5} {:<11} {}", found.result(), found.check(), found.detail());
    std::puts(line.c_str());
    std::fflush(stdout);
  }

  // Every GPU, unless the request names one.
  void OpenDevices(DeviceRequest request, OpenedDevice first) {
    const bool all_gpus =
        first.device->traits().kind == "cuda" && request.name.find(':') == std::string::npos;
    Note("device", first.device->traits().description, "fail");
    devices_.push_back(std::move(first.device));
    for (int ordinal = 1; all_gpus && ordinal < CountGpus().value_or(0); ++ordinal) {
      request.name = fmt::format("cuda:{}", ordinal);
      StatusOr<OpenedDevice> next = OpenDevice(request);
      Note("device", next.ok() ? Finding(next->device->traits().description) : next.status(),
           "fail");
      if (next.ok()) devices_.push_back(std::move(next->device));
    }
  }

  void TestDevices(const DeviceRequest& request) {
    std::vector<Device*> ranks;
    for (const std::unique_ptr<Device>& device : devices_) {
      Note("kernels", CompareWithCpu(*device), "fail");
      ranks.push_back(device.get());
    }
    // A lone device stands for two workers that share it.
    const StatusOr<OpenedDevice> second = ranks.size() == 1 ? OpenDevice(request) : OpenedDevice{};
    if (second.ok() && second->device) ranks.push_back(second->device.get());
    Note("all-reduce", second.ok() ? TryAllReduce(ranks) : second.status(), "fail");
  }

  const bool json_;
  int failures_ = 0;
  std::vector<std::unique_ptr<Device>> devices_;
};

}  // namespace

Status RunCheckup(Device& device, const worker::v1::ProbeTask& task,
                  const std::shared_ptr<Rendezvous>& rendezvous, const std::string& host,
                  v1::Checkup& result) {
  const bool on_gpu = device.traits().kind == "cuda";
  *result.add_findings() = Judge("device", device.traits().description, "fail");
  for (v1::CheckResult& found : CheckHost(on_gpu)) *result.add_findings() = std::move(found);
  *result.add_findings() = Judge("volume", SharedVolume(task, *rendezvous), "fail");
  *result.add_findings() = Judge("kernels", CompareWithCpu(device), "fail");
  if (task.size() == 1) {
    *result.add_findings() =
        Judge("all-reduce", Problem("not tried, since that takes two workers"), "note");
    return OkStatus();
  }
  constexpr int64_t kBytes = 32 << 20;
  const StatusOr<double> seconds =
      TimeAllReduce(device, rendezvous, task.rank(), task.size(), host, kBytes);
  HS_RETURN_IF_ERROR(
      Annotate(seconds.status(), "the all-reduce failed (is traffic between workers allowed?)"));
  const double bandwidth = 2.0 * (task.size() - 1) / task.size() * kBytes / *seconds;
  v1::CheckResult& timed = *result.add_findings() =
      Judge("all-reduce",
            fmt::format("{} over {} workers in {:.1f} ms: {:.2f} GB/s of bus bandwidth",
                        FormatBytes(kBytes), task.size(), 1e3 * *seconds, bandwidth / 1e9),
            "fail");
  timed.set_bytes_per_second(bandwidth);
  return OkStatus();
}

Status RunDoctor(const DeviceRequest& request, bool json) {
  std::signal(SIGPIPE, SIG_IGN);
  return Doctor(json).DiagnoseAttempt(request);
}

}  // namespace halfstep
