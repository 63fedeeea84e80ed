#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <chrono>

#include "common/process/channel.h"
#include "common/process/log.h"
#include "common/sha256.h"
#include "common/spec/spec.h"
#include "common/text.h"
#include "coordinator/server/event_loop.h"
#include "coordinator/server/services.h"
#include "halfstep/v1/volume_service.grpc.pb.h"

namespace halfstep::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxTransfers = 32;
constexpr size_t kMaxPathBytes = 2048;
constexpr int kFilesPerMessage = 1000;
// An upload leaves this much for the histories of the jobs that run.
constexpr int64_t kSpareBytes = 1 << 20;

StatusOr<v1::FilePrefix> Summarize(const Path& path) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  Sha256 hash;
  HS_RETURN_IF_ERROR(hash.Add(file, size));
  v1::FilePrefix whole;
  whole.set_size_bytes(size);
  whole.set_sha256(hash.Hex());
  return whole;
}

// No listing shows what is left of an upload that was given up.
void SweepPartialFiles(const Path& folder) {
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::days(7);
  for (const std::string& name : ListFolder(folder).value_or(std::vector<std::string>())) {
    std::error_code error;
    if (name.starts_with(".halfstep-") && name.ends_with(".partial") &&
        fs::last_write_time(folder / name, error) < long_ago && !error)
      fs::remove(folder / name, error);
  }
}

Status Missing(const std::string& path) {
  return Error(StatusCode::kNotFound, "the volume has no {}; `halfstep ls` shows what it has",
               path);
}

// The volume as one caller may use it, for one call.
class VolumeAccess {
 public:
  // `swept` is the hash of the folder that was last swept of partial files.
  VolumeAccess(EventLoop& loop, Caller caller, std::atomic<size_t>& swept)
      : loop_(loop),
        caller_(std::move(caller)),
        sandbox_(loop.sandbox().For(caller_.owner)),
        swept_(swept) {}

  Status Find(const v1::FindDataRequest& request, v1::FindDataResponse& response) const {
    const StatusOr<std::vector<Path>> paths = sandbox_.Expand(request.pattern());
    std::error_code error;
    response.set_found(paths.ok() && fs::exists(paths->front(), error));
    if (!caller_.owner.empty()) response.set_home(HomeOf(caller_.owner));
    return OkStatus();
  }

  Status Stat(const v1::StatFileRequest& request, v1::StatFileResponse& response) const {
    HS_ASSIGN_OR_RETURN(const Path real, Resolve(request.path()));
    if (std::optional<v1::FileInfo> info = Describe(request.path()))
      *response.mutable_file() = *std::move(info);
    if (!request.has_upload_bytes() || response.file().is_folder()) return OkStatus();
    if (response.has_file() && response.file().size_bytes() == request.upload_bytes()) {
      HS_ASSIGN_OR_RETURN(const v1::FilePrefix whole, Summarize(real));
      response.set_sha256(whole.sha256());
    }
    if (const StatusOr<v1::FilePrefix> arrived = Summarize(PartialPath(real));
        arrived.ok() && arrived->size_bytes() <= request.upload_bytes())
      *response.mutable_arrived() = *arrived;
    return OkStatus();
  }

  Status List(const v1::ListFilesRequest& request,
              grpc::ServerWriter<v1::ListFilesResponse>& writer) const {
    HS_RETURN_IF_ERROR(Resolve(request.path()).status());
    const std::optional<v1::FileInfo> top = Describe(request.path());
    if (!top) return Missing(request.path());
    v1::ListFilesResponse page;
    std::vector<Path> pending;  // The next is last.
    const auto enter = [&](const Path& folder) {
      HS_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                          ListFolder(sandbox_.volume / folder));
      for (auto name = names.rbegin(); name != names.rend(); ++name)
        pending.push_back((folder / *name).lexically_normal());
      return OkStatus();
    };
    if (top->is_folder()) HS_RETURN_IF_ERROR(enter(request.path()));
    if (!top->is_folder()) *page.add_files() = *top;
    while (!pending.empty()) {
      const std::optional<v1::FileInfo> info = Describe(pending.back());
      pending.pop_back();
      if (!info) continue;
      *page.add_files() = *info;
      if (std::error_code error; request.recursive() && info->is_folder() &&
                                 !fs::is_symlink(sandbox_.volume / info->path(), error))
        HS_RETURN_IF_ERROR(enter(info->path()));
      if (page.files_size() == kFilesPerMessage && !writer.Write(std::exchange(page, {})))
        return absl::CancelledError("");
    }
    writer.Write(page);
    return OkStatus();
  }

  Status Upload(grpc::ServerReader<v1::UploadFileRequest>& reader) {
    v1::UploadFileRequest message;
    if (!reader.Read(&message)) return Invalid("the upload has no message");
    const std::string path = message.path();
    HS_ASSIGN_OR_RETURN(const Path real, Resolve(path));
    HS_RETURN_IF_ERROR(CheckIsOwn(real));
    HS_ASSIGN_OR_RETURN(File file, BeginUpload(message, real));
    Sha256 hash;
    HS_RETURN_IF_ERROR(hash.Add(file, message.offset()));
    int64_t left = message.size_bytes() - message.offset();
    do {
      left -= std::ssize(message.data());
      if (left < 0) return Invalid("the upload has more than size_bytes");
      HS_RETURN_IF_ERROR(file.Write(message.data()));
      hash.Add(message.data());
    } while (message.sha256().empty() && reader.Read(&message));
    if (left > 0 || message.sha256().empty())
      return Invalid("the upload ended before its last byte and its checksum");
    if (hash.Hex() != Lowercase(message.sha256())) {
      RemoveTree(file.path()).IgnoreError();
      return Error(StatusCode::kDataLoss, "{} arrived with the wrong checksum; send it again",
                   path);
    }
    HS_RETURN_IF_ERROR(file.Sync());
    HS_RETURN_IF_ERROR(ReplaceFile(file.path(), real));
    Log(Severity::kInfo, "put {} on the volume, by {}", path, caller_.name);
    // Once for a run of uploads to one folder, which may hold many files.
    if (const size_t folder = fs::hash_value(real.parent_path()); swept_.exchange(folder) != folder)
      SweepPartialFiles(real.parent_path());
    return OkStatus();
  }

  Status Download(const v1::DownloadFileRequest& request,
                  grpc::ServerWriter<v1::DownloadFileResponse>& writer) const {
    HS_ASSIGN_OR_RETURN(const Path real, Resolve(request.path()));
    if (!Describe(request.path())) return Missing(request.path());
    HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(real));
    HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
    int64_t offset = std::clamp<int64_t>(request.held().size_bytes(), 0, size);
    Sha256 hash;
    HS_RETURN_IF_ERROR(hash.Add(file, offset));
    if (hash.Hex() != request.held().sha256()) {
      hash = Sha256();
      offset = 0;
    }
    for (v1::DownloadFileResponse message; message.sha256().empty();) {
      message.set_offset(offset);
      HS_RETURN_IF_ERROR(ReadBlock(file, offset, size, *message.mutable_data()));
      hash.Add(message.data());
      offset += std::ssize(message.data());
      if (offset == size) message.set_sha256(hash.Hex());
      if (!writer.Write(message)) return absl::CancelledError("");
    }
    return OkStatus();
  }

  Status Remove(const v1::RemoveFileRequest& request) {
    HS_ASSIGN_OR_RETURN(const Path real, Resolve(request.path()));
    HS_RETURN_IF_ERROR(CheckIsOwn(real));
    if (real == sandbox_.volume) return Invalid("the volume's root cannot be removed");
    HS_RETURN_IF_ERROR(CheckUnused(real));
    std::error_code error;
    if (!fs::exists(real, error) && !fs::exists(PartialPath(real), error))
      return Missing(request.path());
    // A link goes, and not what it leads to.
    const Path named = (sandbox_.volume / request.path() / "").lexically_normal().parent_path();
    if (fs::is_directory(fs::symlink_status(named, error)) && !request.recursive())
      return Invalid("{} is a folder; add --recursive to remove all that is in it", request.path());
    HS_ASSIGN_OR_RETURN(const Path parent, FollowLinks(named.parent_path()));
    if (!IsWithin(parent, sandbox_.volume))
      return Invalid("{} leads out of the volume", request.path());
    HS_RETURN_IF_ERROR(CheckIsOwn(parent / named.filename()));
    HS_RETURN_IF_ERROR(RemoveTree(PartialPath(real)));
    HS_RETURN_IF_ERROR(RemoveTree(named));
    Log(Severity::kInfo, "removed {} from the volume, by {}", request.path(), caller_.name);
    return OkStatus();
  }

 private:
  // Hidden files are the daemons' own, or else someone's keys and settings.
  StatusOr<Path> Resolve(const std::string& path) const {
    if (path.size() > kMaxPathBytes || HasControlCharacter(path) || path.starts_with('/') ||
        HasHiddenName(path)) {
      return Invalid(
          "\"{}\" is not a path on the volume: that starts at its root without a \"/\", has up to "
          "{} bytes and no control character, and has no name that starts with a dot",
          path, kMaxPathBytes);
    }
    HS_ASSIGN_OR_RETURN(Path real, FollowLinks(sandbox_.volume / path));
    if (!IsWithin(real, sandbox_.volume)) return Invalid("{} leads out of the volume", path);
    if (IsWithin(real, sandbox_.state_folder)) return Invalid("{} is the coordinator's own", path);
    if (sandbox_.IsAnothers(real))
      return Error(StatusCode::kPermissionDenied,
                   "{} has other owners' files, which {} may not see", path, caller_.name);
    return real;
  }

  Status CheckIsOwn(const Path& real) const {
    if (caller_.owner.empty() || (IsWithin(real, sandbox_.home()) && real != sandbox_.home()))
      return OkStatus();
    return Error(StatusCode::kPermissionDenied, "{} may write only under {}/", caller_.name,
                 HomeOf(caller_.owner).string());
  }

  Status CheckUnused(const Path& real) {
    if (IsWithin(sandbox_.state_folder, real))
      return Invalid("the coordinator's state is in there");
    const std::vector<Use> uses = loop_.Uses();
    HS_RETURN_IF_ERROR(CheckNotWritten(loop_.sandbox(), uses, real));
    return CheckNotRead(loop_.sandbox(), uses, real);
  }

  std::optional<v1::FileInfo> Describe(const Path& path) const {
    const StatusOr<Path> real = Resolve(path);
    std::error_code error;
    const fs::file_status status = fs::status(real.value_or(""), error);
    if (!fs::is_regular_file(status) && !fs::is_directory(status)) return std::nullopt;
    v1::FileInfo info;
    info.set_path(path);
    info.set_is_folder(fs::is_directory(status));
    if (!info.is_folder()) info.set_size_bytes(static_cast<int64_t>(fs::file_size(*real, error)));
    return info;
  }

  // The partial file, locked, and cut to what is kept.
  StatusOr<File> BeginUpload(const v1::UploadFileRequest& first, const Path& real) {
    if (std::error_code error; fs::is_directory(real, error))
      return Invalid("\"{}\" is a folder on the volume", first.path());
    if (first.offset() < 0 || first.offset() > first.size_bytes())
      return Invalid("offset must be from 0 to size_bytes");
    HS_RETURN_IF_ERROR(CheckUnused(real));
    HS_RETURN_IF_ERROR(MakeFolders(real.parent_path()));
    if (std::error_code error; fs::is_symlink(PartialPath(real), error))
      HS_RETURN_IF_ERROR(RemoveTree(PartialPath(real)));
    const int64_t wanted = first.size_bytes() - first.offset();
    if (const int64_t free = FreeBytes(real.parent_path()).value_or(INT64_MAX);
        wanted > free - kSpareBytes) {
      return Error(StatusCode::kResourceExhausted, "{} needs {}, but the volume has {} free",
                   first.path(), FormatBytes(static_cast<double>(wanted)),
                   FormatBytes(static_cast<double>(free)));
    }
    StatusOr<File> file = File::Lock(PartialPath(real));
    if (absl::IsAborted(file.status()))
      return Error(StatusCode::kAborted,
                   "another upload to {} is open; try again when that has ended", first.path());
    HS_RETURN_IF_ERROR(file.status());
    if (file->Size().value_or(0) < first.offset())
      return absl::AbortedError("less than `offset` has arrived");
    HS_RETURN_IF_ERROR(file->Truncate(first.offset()));
    return file;
  }

  EventLoop& loop_;
  const Caller caller_;
  const Sandbox sandbox_;
  std::atomic<size_t>& swept_;
};

class VolumeService final : public v1::VolumeService::Service {
 public:
  VolumeService(EventLoop& loop, CallAuthorizer& authorizer)
      : loop_(loop), authorizer_(authorizer) {}

  grpc::Status StatFile(grpc::ServerContext* call, const v1::StatFileRequest* request,
                        v1::StatFileResponse* response) override {
    return Serve(*call, [&](VolumeAccess& volume) { return volume.Stat(*request, *response); });
  }

  grpc::Status FindData(grpc::ServerContext* call, const v1::FindDataRequest* request,
                        v1::FindDataResponse* response) override {
    return Serve(*call, [&](VolumeAccess& volume) { return volume.Find(*request, *response); });
  }

  grpc::Status ListFiles(grpc::ServerContext* call, const v1::ListFilesRequest* request,
                         grpc::ServerWriter<v1::ListFilesResponse>* writer) override {
    return Serve(*call, [&](VolumeAccess& volume) { return volume.List(*request, *writer); });
  }

  grpc::Status UploadFile(grpc::ServerContext* call,
                          grpc::ServerReader<v1::UploadFileRequest>* reader,
                          v1::UploadFileResponse* /*response*/) override {
    return Serve(*call, [&](VolumeAccess& volume) { return volume.Upload(*reader); });
  }

  grpc::Status DownloadFile(grpc::ServerContext* call, const v1::DownloadFileRequest* request,
                            grpc::ServerWriter<v1::DownloadFileResponse>* writer) override {
    return Serve(*call, [&](VolumeAccess& volume) { return volume.Download(*request, *writer); });
  }

  grpc::Status RemoveFile(grpc::ServerContext* call, const v1::RemoveFileRequest* request,
                          v1::RemoveFileResponse* /*response*/) override {
    return Serve(*call, [&](VolumeAccess& volume) { return volume.Remove(*request); });
  }

 private:
  grpc::Status Serve(grpc::ServerContext& call, absl::FunctionRef<Status(VolumeAccess&)> work) {
    const StatusOr<Caller> caller = authorizer_.Admit(call, Role::kSubmitter);
    if (!caller.ok()) return ToGrpc(caller.status());
    VolumeAccess volume(loop_, *caller, swept_);
    const absl::Cleanup leave = [this] { --transfers_; };
    if (++transfers_ <= kMaxTransfers) return ToGrpc(work(volume));
    call.AddTrailingMetadata(kRetryTrailer, "1000");
    return ToGrpc(Error(StatusCode::kResourceExhausted, "{} transfers are open, which is the limit",
                        kMaxTransfers));
  }

  EventLoop& loop_;
  CallAuthorizer& authorizer_;
  std::atomic<int> transfers_ = 0;
  std::atomic<size_t> swept_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeVolumeService(EventLoop& loop, CallAuthorizer& authorizer) {
  return std::make_unique<VolumeService>(loop, authorizer);
}

}  // namespace halfstep::coordinator
