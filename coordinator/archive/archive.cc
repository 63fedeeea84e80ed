#include "coordinator/archive/archive.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_split.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "common/checksum.h"
#include "common/spec/changes.h"
#include "common/spec/spec.h"
#include "common/storage/model_files.h"

namespace halfstep::coordinator {
namespace {

// A write to a file system may be cut short, so the index has a second copy, which is written
// first.
constexpr std::array kIndexNames = {"archive.json", "archive.json.bak"};
constexpr absl::Duration kAnswerTime = absl::Seconds(20);
constexpr absl::Duration kQuickAnswerTime = absl::Seconds(5);
constexpr int64_t kMaxIndexBytes = 16 << 20;

bool ParseStored(const std::string& text, google::protobuf::Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;  // So that a later format gets as far as its version.
  return google::protobuf::util::JsonStringToMessage(text, &message, options).ok();
}

Status WriteStored(const Path& path, const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = options.preserve_proto_field_names = true;
  std::string text;
  HS_CHECK(google::protobuf::util::MessageToJsonString(message, &text, options).ok());
  HS_RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  return WriteFileAtomically(path, text);
}

std::string CheckpointName(int64_t step) { return JobFolder{}.checkpoint(step); }

std::optional<std::string> ManifestChecksum(const Path& checkpoint) {
  const StatusOr<std::string> text = ReadFile(checkpoint / kManifestName, kMaxIndexBytes);
  return text.ok() ? std::optional(ChecksumOf(*text)) : std::nullopt;
}

bool IsThere(const Path& path) {
  std::error_code error;
  return std::filesystem::exists(path, error);
}

bool HaveSameCopies(const store::v1::ArchiveIndex& a, const store::v1::ArchiveIndex& b) {
  const auto listed = [](const store::v1::ArchiveIndex& index) {
    return std::map<int64_t, std::string>(index.checkpoints().begin(), index.checkpoints().end());
  };
  return a.writer() == b.writer() && listed(a) == listed(b) && a.export_() == b.export_();
}

bool WasUndone(const Path& checkpoint, const std::map<int64_t, int64_t>& undone) {
  const StatusOr<store::v1::Manifest> manifest = ReadManifest(checkpoint);
  return manifest.ok() && std::ranges::any_of(undone, [&](const auto& rollback) {
           return manifest->state().step() > rollback.first &&
                  manifest->state().attempt() <= rollback.second;
         });
}

}  // namespace

bool HasCheckpoint(const JobFolder& folder) {
  return std::ranges::any_of(
      ListFolder(folder.checkpoints()).value_or(std::vector<std::string>()),
      [](const std::string& name) { return JobFolder::StepOf(name).has_value(); });
}

Archive::Archive(const Rclone& rclone, std::string location, const v1::Job& job, JobFolder folder)
    : rclone_(rclone),
      location_(std::move(location)),
      job_(job),
      folder_(std::move(folder)),
      writer_(fmt::format("{}@{}.{:09}", job.id(), job.submit_time().seconds(),
                          job.submit_time().nanos())) {
  store::v1::ArchiveMark mark;
  if (ParseStored(ReadFile(folder_.archive_mark(), kMaxIndexBytes).value_or(""), mark) &&
      mark.format_version() == kArchiveFormatVersion && mark.location() == ChecksumOf(location_))
    index_ = mark.index();
}

Archive::Checksums Archive::LocalCheckpoints() const {
  Checksums local;
  for (const std::string& name :
       ListFolder(folder_.checkpoints()).value_or(std::vector<std::string>())) {
    const std::optional<int64_t> step = JobFolder::StepOf(name);
    if (const auto checksum = step ? ManifestChecksum(folder_.checkpoint(*step)) : std::nullopt)
      local[*step] = *checksum;
  }
  return local;
}

std::optional<std::string> Archive::LocalExport() const {
  if (!job_.has_exported_step() || !HasWeights(folder_.model())) return std::nullopt;
  std::string list = std::to_string(job_.exported_step());
  for (const auto* files : {&job_.exported_files(), &job_.adapter_files()}) {
    for (const v1::ExportedFile& file : *files) list += file.name() + file.xxh3();
  }
  return ChecksumOf(list);
}

bool Archive::HasExport() const {
  return index_.has_export_() && LocalExport().value_or(index_.export_()) == index_.export_();
}

bool Archive::IsCurrent() const {
  return LocalCheckpoints() ==
             Checksums(index_.checkpoints().begin(), index_.checkpoints().end()) &&
         (!LocalExport() || HasExport());
}

StatusOr<std::optional<store::v1::ArchiveIndex>> Archive::FetchIndex(
    absl::Duration patience) const {
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, rclone_.List(location_, patience));
  for (const char* name : kIndexNames) {
    if (std::ranges::count(names, name) == 0) continue;
    HS_ASSIGN_OR_RETURN(const std::string text, rclone_.Run({"cat", "--", At(name)}, patience));
    store::v1::ArchiveIndex index;
    if (!ParseStored(text, index) || index.format_version() < 1) continue;
    if (index.format_version() <= kArchiveFormatVersion) return index;
    return Invalid(
        "the archive has format {}, but this release reads up to {}; use a later Halfstep",
        index.format_version(), kArchiveFormatVersion);
  }
  for (const char* name : {kIndexNames[0], "checkpoints/", "model/", "adapter/"}) {
    if (std::ranges::count(names, name) > 0)
      return Invalid(
          "the archive has {} without an index that Halfstep wrote, and the job would "
          "replace it; give --archive a new place",
          name);
  }
  return std::nullopt;
}

Status Archive::Adopt(std::optional<store::v1::ArchiveIndex> found) {
  if (found && found->writer() != writer_ && !HaveSameCopies(*found, index_))
    return Invalid(
        "the archive belongs to another run of a job named \"{}\"; give --archive a new place, or "
        "go on from that run's checkpoints in an empty folder",
        found->spec().name());
  index_ = std::move(found).value_or(store::v1::ArchiveIndex());
  return OkStatus();
}

Status Archive::WriteMark() const {
  store::v1::ArchiveMark mark;
  mark.set_format_version(kArchiveFormatVersion);
  mark.set_location(ChecksumOf(location_));
  *mark.mutable_index() = index_;
  return WriteStored(folder_.archive_mark(), mark);
}

Status Archive::WriteIndex() {
  index_.set_format_version(kArchiveFormatVersion);
  index_.set_writer(writer_);
  index_.set_owner(job_.owner());
  *index_.mutable_spec() = job_.spec();
  const Path file = folder_.archiving() / kIndexNames[0];
  HS_RETURN_IF_ERROR(WriteStored(file, index_));
  for (const char* name : std::views::reverse(kIndexNames))
    HS_RETURN_IF_ERROR(
        rclone_.Run({"copyto", "--ignore-times", "--", file, At(name)}, kAnswerTime).status());
  return WriteMark();
}

Status Archive::CheckIsOwn() {
  const auto found = FetchIndex(kQuickAnswerTime);
  if (!found.ok()) return absl::IsInvalidArgument(found.status()) ? found.status() : OkStatus();
  return Adopt(*found);
}

Status Archive::Restore(const std::map<int64_t, int64_t>& undone) {
  HS_ASSIGN_OR_RETURN(const auto found, FetchIndex(kAnswerTime));
  if (!found) return OkStatus();
  const Checksums listed(found->checkpoints().begin(), found->checkpoints().end());
  const int64_t newest = listed.empty() ? 0 : listed.rbegin()->first;
  // The job has gone back to its start, and the archive has yet to follow.
  if (IsThere(folder_.undone(newest))) return Adopt(found);
  if (found->writer() != writer_ && found->writer() != index_.writer()) {
    if (found->spec().name() != job_.spec().name() ||
        (!job_.owner().empty() && found->owner() != job_.owner()))
      return Invalid("the archive belongs to another job, \"{}\"; give --archive a new place",
                     found->spec().name());
    HS_ASSIGN_OR_RETURN(const v1::JobSpec earlier, ResolveSpec(found->spec()));
    HS_RETURN_IF_ERROR(Annotate(CarryOn(earlier, job_.spec(), newest).status(),
                                "the archive belongs to another job"));
  }
  const JobFolder arrived{folder_.restoring()};
  for (const auto& [step, checksum] : listed) {
    const Path copy = arrived.checkpoint(step);
    HS_RETURN_IF_ERROR(rclone_.Transfer({"sync", "--", At(CheckpointName(step)), copy}).status());
    // What is damaged, the job sets aside as it would any checkpoint.
    HS_RETURN_IF_ERROR(MakeFolders(copy));
    HS_RETURN_IF_ERROR(SyncTree(copy));
  }
  index_ = *found;
  HS_RETURN_IF_ERROR(WriteMark());
  HS_RETURN_IF_ERROR(MakeFolders(folder_.checkpoints()));
  for (const auto& [step, checksum] : std::views::reverse(listed))
    HS_RETURN_IF_ERROR(
        MoveIntoPlace(arrived.checkpoint(step), WasUndone(arrived.checkpoint(step), undone)
                                                    ? folder_.undone(step)
                                                    : folder_.checkpoint(step)));
  return RemoveTree(folder_.restoring());
}

// First of all, since a resume from the archive must not take a course that the job has left.
Status Archive::DropUndone(const Checksums& local) {
  const Checksums listed(index_.checkpoints().begin(), index_.checkpoints().end());
  if (listed.empty() || (local.empty() && !IsThere(folder_.undone(listed.rbegin()->first))))
    return OkStatus();
  for (const auto& [step, checksum] : listed) {
    const auto own = local.find(step);
    if (own != local.end()
            ? own->second != checksum
            : local.upper_bound(step) == local.end() || IsThere(folder_.undone(step)))
      index_.mutable_checkpoints()->erase(step);
  }
  return index_.checkpoints().size() < listed.size() ? WriteIndex() : OkStatus();
}

// Hard links keep the files while the job goes on and deletes them. Where the volume has no links,
// a copy that the job overtakes fails, and the next try takes a newer one.
Path Archive::Pin(const std::string& name) const {
  using std::filesystem::copy_options;
  const Path links = folder_.archiving() / "files";
  if (!RemoveTree(links).ok() || !MakeFolders(folder_.archiving()).ok()) return folder_.root / name;
  std::error_code error;
  std::filesystem::copy(
      folder_.root / name, links,
      copy_options::recursive | copy_options::create_hard_links | copy_options::skip_symlinks,
      error);
  return error ? folder_.root / name : links;
}

// It is chosen and pinned in one go, since the job may drop checkpoints faster than the store
// answers.
StatusOr<std::optional<int64_t>> Archive::CopyNewestMissing(Exclusive exclusively) {
  std::optional<int64_t> step;
  Path from;
  HS_RETURN_IF_ERROR(exclusively([&] {
    for (const auto& [one, checksum] : LocalCheckpoints()) {
      if (!index_.checkpoints().contains(one)) step = one;
    }
    if (step) from = Pin(CheckpointName(*step));
    return OkStatus();
  }));
  const std::optional<std::string> checksum = step ? ManifestChecksum(from) : std::nullopt;
  if (!step || !checksum) return std::nullopt;
  const std::string name = CheckpointName(*step);
  HS_RETURN_IF_ERROR(rclone_
                         .Transfer({"sync", fmt::format("--exclude=/{}", kManifestName),
                                    "--delete-excluded", "--", from, At(name)})
                         .status());
  HS_RETURN_IF_ERROR(
      rclone_.Transfer({"copyto", "--", from / kManifestName, At(name + "/" + kManifestName)})
          .status());
  if (ManifestChecksum(from) != checksum) return std::nullopt;
  (*index_.mutable_checkpoints())[*step] = *checksum;
  HS_RETURN_IF_ERROR(WriteIndex());
  return step;
}

Status Archive::CopyExport(const std::string& checksum, Exclusive exclusively) {
  if (index_.has_export_()) {
    index_.clear_export_();
    HS_RETURN_IF_ERROR(WriteIndex());
  }
  for (const std::string name : {JobFolder{}.model(), JobFolder{}.adapter()}) {
    if (!IsThere(folder_.root / name)) continue;
    Path from;
    HS_RETURN_IF_ERROR(exclusively([&] {
      from = Pin(name);
      return OkStatus();
    }));
    HS_RETURN_IF_ERROR(rclone_.Transfer({"sync", "--", from, At(name)}).status());
  }
  index_.set_export_(checksum);
  return WriteIndex();
}

// The old ones stay until one that is newer than them is whole.
Status Archive::Prune() {
  const Checksums local = LocalCheckpoints();
  const Checksums listed(index_.checkpoints().begin(), index_.checkpoints().end());
  for (const auto& [step, checksum] : listed) {
    const int64_t newest = listed.rbegin()->first;
    // The newest is of a course that the job has just left, unless the job has got that far.
    if (!local.contains(step) && step < newest && local.lower_bound(newest) != local.end())
      index_.mutable_checkpoints()->erase(step);
  }
  if (index_.checkpoints().size() < listed.size()) HS_RETURN_IF_ERROR(WriteIndex());
  // By files, since some stores go on listing a folder that is empty.
  const StatusOr<std::string> files =
      rclone_.Transfer({"lsf", "--recursive", "--files-only", "--", At("checkpoints")});
  if (!absl::IsNotFound(files.status())) HS_RETURN_IF_ERROR(files.status());
  const std::vector<std::string> paths = absl::StrSplit(files.value_or(""), '\n');
  std::set<std::string> unlisted;
  for (const std::string& path : paths) {
    const std::string name = path.substr(0, path.find('/'));
    if (const std::optional<int64_t> step = JobFolder::StepOf(name);
        step && !index_.checkpoints().contains(*step))
      unlisted.insert(fmt::format("--include=/{}/**", name));
  }
  if (unlisted.empty()) return OkStatus();
  std::vector<std::string> command = {"delete", "--rmdirs"};
  command.insert(command.end(), unlisted.begin(), unlisted.end());
  command.insert(command.end(), {"--", At("checkpoints")});
  return rclone_.Transfer(std::move(command)).status();
}

Status Archive::Sync(Exclusive exclusively) {
  const Checksums local = LocalCheckpoints();
  const std::optional<std::string> exported = LocalExport();
  if (local.empty() && !exported && index_.checkpoints().empty()) return OkStatus();
  const absl::Cleanup tidy = [&] { RemoveTree(folder_.archiving()).IgnoreError(); };
  HS_ASSIGN_OR_RETURN(const auto found, FetchIndex(kAnswerTime));
  HS_RETURN_IF_ERROR(Adopt(found));
  // Until a job has taken a step of its own, it leaves the archive to the run that it came from.
  if (found && found->writer() != writer_ && IsCurrent()) return OkStatus();
  if (index_.writer() != writer_) HS_RETURN_IF_ERROR(WriteIndex());
  HS_RETURN_IF_ERROR(DropUndone(local));
  for (bool goes_on = true; goes_on;) {
    HS_ASSIGN_OR_RETURN(const std::optional<int64_t> copied, CopyNewestMissing(exclusively));
    // If the job has moved on meanwhile, another round is owed.
    goes_on = copied && LocalCheckpoints() == local;
  }
  if (exported && !HasExport()) HS_RETURN_IF_ERROR(CopyExport(*exported, exclusively));
  HS_RETURN_IF_ERROR(Prune());
  return WriteMark();
}

}  // namespace halfstep::coordinator
