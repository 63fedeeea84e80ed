#include "cli/rpc/remote_volume.h"

#include "cli/render/display.h"
#include "cli/rpc/rpc_channel.h"
#include "common/sha256.h"
#include "halfstep/v1/volume_service.grpc.pb.h"

namespace halfstep::cli {
namespace {

using Files = v1::VolumeService::Stub;

template <typename Request>
Request At(const std::string& path) {
  Request request;
  request.set_path(path);
  return request;
}

// Of the file's first bytes, if they have this checksum.
StatusOr<std::optional<Sha256>> HashIfEqual(const File& file, int64_t bytes,
                                            const std::string& sha256) {
  Sha256 hash;
  if (!sha256.empty()) HS_RETURN_IF_ERROR(hash.Add(file, bytes));
  return hash.Hex() == sha256 ? std::optional(std::move(hash)) : std::nullopt;
}

// What a download has written so far. Until it has something to write, the file that it would
// replace stands in, so that one which is already there is not sent again.
class PartialDownload {
 public:
  PartialDownload(Path path, int64_t size, bool sets_aside)
      : path_(std::move(path)), size_(size), sets_aside_(sets_aside) {}

  StatusOr<v1::FilePrefix> Held() {
    std::error_code error;
    const bool begun = std::filesystem::exists(PartialPath(path_), error);
    const StatusOr<File> file = File::OpenToRead(begun ? PartialPath(path_) : path_);
    v1::FilePrefix held;
    if (!file.ok() || (!begun && file->Size().value_or(-1) != size_)) return held;
    in_place_ = !begun;
    held.set_size_bytes(file->Size().value_or(0));
    HS_RETURN_IF_ERROR(hash_.Add(*file, held.size_bytes()));
    held.set_sha256(hash_.Hex());
    return held;
  }

  Status Take(const v1::DownloadFileResponse& message) {
    if (in_place_ && !partial_ && message.sha256() == hash_.Hex()) return OkStatus();
    if (!partial_) {
      HS_RETURN_IF_ERROR(MakeFolders(path_.parent_path() / "."));
      // It has grown since it was listed.
      if (std::error_code error; in_place_ && message.offset() > 0)
        std::filesystem::copy_file(path_, PartialPath(path_), error);
      HS_ASSIGN_OR_RETURN(partial_, File::Lock(PartialPath(path_)));
      HS_RETURN_IF_ERROR(partial_->Truncate(message.offset()));
      hash_ = Sha256();
      HS_RETURN_IF_ERROR(hash_.Add(*partial_, message.offset()));
    }
    HS_RETURN_IF_ERROR(partial_->Write(message.data()));
    hash_.Add(message.data());
    if (message.sha256().empty()) return OkStatus();
    if (message.sha256() != hash_.Hex()) {
      RemoveTree(partial_->path()).IgnoreError();
      return Error(StatusCode::kDataLoss,
                   "{} arrived with the wrong checksum; run the same command again",
                   path_.string());
    }
    HS_RETURN_IF_ERROR(partial_->Sync());
    if (std::error_code error; sets_aside_ && std::filesystem::exists(path_, error)) {
      const Path aside = UnusedPath(path_);
      HS_RETURN_IF_ERROR(ReplaceFile(path_, aside));
      Remark(fmt::format("kept the earlier {} as {}", path_.string(), aside.filename().string()));
    }
    return ReplaceFile(partial_->path(), path_);
  }

 private:
  const Path path_;
  const int64_t size_;
  const bool sets_aside_;
  bool in_place_ = false;
  Sha256 hash_;
  std::optional<File> partial_;
};

}  // namespace

StatusOr<std::optional<v1::FileInfo>> RemoteVolume::Stat(const std::string& path) {
  HS_ASSIGN_OR_RETURN(const v1::StatFileResponse found,
                      connection_.channel().Call(&Files::StatFile, At<v1::StatFileRequest>(path)));
  return found.has_file() ? std::optional(found.file()) : std::nullopt;
}

StatusOr<v1::FindDataResponse> RemoteVolume::FindData(const std::string& pattern) {
  v1::FindDataRequest request;
  request.set_pattern(pattern);
  return connection_.channel().Call(&Files::FindData, request);
}

StatusOr<std::vector<v1::FileInfo>> RemoteVolume::List(const std::string& path, bool recursive) {
  HS_RETURN_IF_ERROR(Stat(path).status());  // What follows has no deadline.
  auto request = At<v1::ListFilesRequest>(path);
  request.set_recursive(recursive);
  std::vector<v1::FileInfo> files;
  HS_RETURN_IF_ERROR(connection_.channel().Try(std::nullopt, [&](grpc::ClientContext& context) {
    const auto stream = Files(connection_.channel().grpc()).ListFiles(&context, request);
    for (v1::ListFilesResponse page; stream->Read(&page);)
      files.insert(files.end(), page.files().begin(), page.files().end());
    return stream->Finish();
  }));
  return files;
}

Status RemoteVolume::Remove(const std::string& path, bool recursive) {
  HS_RETURN_IF_ERROR(Stat(path).status());
  auto request = At<v1::RemoveFileRequest>(path);
  request.set_recursive(recursive);
  return connection_.channel().Call(&Files::RemoveFile, request, std::nullopt).status();
}

StatusOr<int64_t> RemoteVolume::RetryTransfer(
    const std::function<Status(int64_t& moved)>& transfer) {
  constexpr int kMaxTries = 8;
  int64_t moved = 0;
  for (int tries = 1;; ++tries) {
    const int64_t before = moved;
    Status status = transfer(moved);
    if (status.ok()) return moved;
    // The coordinator may take a moment to let go of an upload that broke.
    const bool may_pass =
        absl::IsUnavailable(status) || absl::IsAborted(status) || absl::IsCancelled(status);
    if (absl::IsUnavailable(status) && moved > before) tries = 1;
    if (!may_pass || tries == kMaxTries) return status;
    absl::SleepFor(absl::Milliseconds(50 << tries));
    if (!connection_.AwaitCoordinator(std::chrono::seconds(60)))
      return Error(status.code(), "{}; the same command goes on from where it stopped",
                   Message(status));
  }
}

StatusOr<int64_t> RemoteVolume::Upload(const Path& from, const std::string& to,
                                       const Progress& progress) {
  return RetryTransfer([&](int64_t& moved) { return TryUpload(from, to, progress, moved); });
}

StatusOr<int64_t> RemoteVolume::Download(const v1::FileInfo& from, const Path& to, bool sets_aside,
                                         const Progress& progress) {
  return RetryTransfer(
      [&](int64_t& moved) { return TryDownload(from, to, sets_aside, progress, moved); });
}

Status RemoteVolume::TryUpload(const Path& from, const std::string& to, const Progress& progress,
                               int64_t& moved) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(from));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  auto question = At<v1::StatFileRequest>(to);
  question.set_upload_bytes(size);
  HS_ASSIGN_OR_RETURN(const v1::StatFileResponse there,
                      connection_.channel().Call(&Files::StatFile, question, std::nullopt));
  HS_ASSIGN_OR_RETURN(const std::optional<Sha256> whole, HashIfEqual(file, size, there.sha256()));
  if (whole) return OkStatus();

  Status reading;
  const Status sending = connection_.channel().Try(std::nullopt, [&](grpc::ClientContext& context) {
    std::optional<Sha256> hash =
        HashIfEqual(file, there.arrived().size_bytes(), there.arrived().sha256())
            .value_or(std::nullopt);
    int64_t offset = hash ? there.arrived().size_bytes() : 0;
    if (!hash) hash.emplace();
    auto message = At<v1::UploadFileRequest>(to);
    message.set_size_bytes(size);
    message.set_offset(offset);
    v1::UploadFileResponse response;
    const auto stream = Files(connection_.channel().grpc()).UploadFile(&context, &response);
    while (message.sha256().empty() &&
           (reading = ReadBlock(file, offset, size, *message.mutable_data())).ok()) {
      hash->Add(message.data());
      offset += std::ssize(message.data());
      if (offset == size) message.set_sha256(hash->Hex());
      if (!stream->Write(message)) break;
      moved += std::ssize(message.data());
      progress(offset);
    }
    stream->WritesDone();
    return stream->Finish();
  });
  return reading.ok() ? sending : reading;
}

Status RemoteVolume::TryDownload(const v1::FileInfo& from, const Path& to, bool sets_aside,
                                 const Progress& progress, int64_t& moved) {
  PartialDownload arrival(to, from.size_bytes(), sets_aside);
  auto request = At<v1::DownloadFileRequest>(from.path());
  HS_ASSIGN_OR_RETURN(*request.mutable_held(), arrival.Held());
  Status writing;
  const Status receiving =
      connection_.channel().Try(std::nullopt, [&](grpc::ClientContext& context) {
        const auto stream = Files(connection_.channel().grpc()).DownloadFile(&context, request);
        for (v1::DownloadFileResponse message; writing.ok() && stream->Read(&message);) {
          writing = arrival.Take(message);
          moved += std::ssize(message.data());
          progress(message.offset() + std::ssize(message.data()));
        }
        if (!writing.ok()) context.TryCancel();
        return stream->Finish();
      });
  return writing.ok() ? receiving : writing;
}

}  // namespace halfstep::cli
