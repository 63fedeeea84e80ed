// The file is TFRecords, each a tensorflow.Event. The few fields that scalars take are written by
// their numbers.

#include "coordinator/store/tensorboard_file.h"

#include <google/protobuf/unknown_field_set.h>

#include <array>
#include <bit>
#include <cmath>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {
namespace {

using Fields = google::protobuf::UnknownFieldSet;
using Scalars = std::vector<std::pair<std::string, double>>;

constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5,
              kSessionLog = 7;             // Of Event.
constexpr int kValue = 1;                  // Of Summary.
constexpr int kTag = 1, kSimpleValue = 2;  // Of its Value.
constexpr int kStatus = 1, kStart = 1;     // Of SessionLog.

constexpr auto kCastagnoli = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = (table[byte] >> 1) ^ (table[byte] % 2 * 0x82f63b78);
  }
  return table;
}();

template <typename Number>
std::string LittleEndian(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string WithChecksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = kCastagnoli[static_cast<uint8_t>(crc ^ byte)] ^ (crc >> 8);
  return bytes + LittleEndian<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8);
}

std::string Record(const v1::Event& event, int64_t step, int field, const std::string& content) {
  Fields fields;
  fields.AddFixed64(kWallTime, std::bit_cast<uint64_t>(static_cast<double>(event.time().seconds()) +
                                                       event.time().nanos() / 1e9));
  fields.AddVarint(kStep, step);
  fields.AddLengthDelimited(field, content);
  std::string bytes;
  fields.SerializeToString(&bytes);
  return WithChecksum(LittleEndian<uint64_t>(bytes.size())) + WithChecksum(bytes);
}

std::string Summary(const Scalars& scalars) {
  Fields summary;
  for (const auto& [tag, number] : scalars) {
    Fields value;
    value.AddLengthDelimited(kTag, tag);
    value.AddFixed32(kSimpleValue, std::bit_cast<uint32_t>(static_cast<float>(number)));
    value.SerializeToString(summary.AddLengthDelimited(kValue));
  }
  std::string bytes;
  summary.SerializeToString(&bytes);
  return bytes;
}

// Adds a script's own `metrics`, and leaves out the usual ones that it does not have.
Scalars WithNamed(Scalars scalars, const std::string& group,
                  const google::protobuf::Map<std::string, double>& metrics) {
  std::erase_if(scalars, [&](const auto& scalar) {
    return std::isnan(scalar.second) && scalar.first != group + "loss";
  });
  for (const auto& [name, value] : metrics) {
    if (name != "accuracy") scalars.emplace_back(group + name, value);
  }
  return scalars;
}

// With their step.
std::pair<int64_t, Scalars> ScalarsOf(const v1::Event& event) {
  if (const v1::ValidationEvent& scores = event.validation(); event.has_validation()) {
    const std::string group = scores.has_averaged() ? "validation_averaged/" : "validation/";
    Scalars all = {{group + "loss", scores.loss()},
                   {group + "perplexity", scores.perplexity()},
                   {group + "accuracy", scores.accuracy()}};
    if (scores.has_bleu())
      all.insert(all.end(), {{group + "bleu", scores.bleu()},
                             {group + "subword_bleu", scores.subword_bleu()}});
    return {scores.step(), WithNamed(std::move(all), group, scores.metrics())};
  }
  Scalars scalars;
  for (const v1::SegmentStatistics& segment : event.statistics().segments()) {
    scalars.emplace_back("underflow/" + segment.name(), segment.underflow());
    scalars.emplace_back("activation_headroom/" + segment.name(), segment.activation_headroom());
    scalars.emplace_back("gradient_headroom/" + segment.name(), segment.gradient_headroom());
  }
  if (event.has_statistics()) return {event.statistics().step(), scalars};
  const v1::AttemptEvent& attempt = event.attempt();
  scalars = {
      {"train/loss", attempt.loss()},
      {"train/accuracy", attempt.accuracy()},
      {"train/gradient_norm", attempt.grad_norm()},
      {"train/learning_rate", attempt.lr()},
      {"train/tokens_per_second",
       static_cast<double>(ProcessedTokens(attempt)) / attempt.seconds()},
      {"precision/log2_loss_scale", std::log2(attempt.loss_scale())},
      {"precision/unapplied_attempts", static_cast<double>(attempt.attempt() - attempt.step())}};
  return {attempt.step(), WithNamed(std::move(scalars), "train/", attempt.metrics())};
}

}  // namespace

StatusOr<TensorBoardFile> TensorBoardFile::Create(const Path& folder, const v1::Event& first) {
  HS_RETURN_IF_ERROR(MakeFolders(folder));
  // TensorBoard reads a folder's files in the order of their names.
  HS_ASSIGN_OR_RETURN(File file,
                      File::Create(folder / fmt::format("events.out.tfevents.{}.{:012}",
                                                        first.time().seconds(), first.index())));
  HS_RETURN_IF_ERROR(file.Write(Record(first, 0, kFileVersion, "brain.Event:2")));
  return TensorBoardFile(std::move(file));
}

bool TensorBoardFile::Shows(const v1::Event& event) {
  return event.attempt().verdict() == v1::VERDICT_APPLY || event.has_validation() ||
         event.has_statistics() || event.has_generation();
}

Status TensorBoardFile::Append(const v1::Event& event) {
  if (!event.has_generation()) {
    const auto [step, scalars] = ScalarsOf(event);
    return file_.Write(Record(event, step, kSummary, Summary(scalars)));
  }
  // A start makes TensorBoard drop what it has from that step on, which a rollback has undone.
  Fields start;
  start.AddVarint(kStatus, kStart);
  std::string bytes;
  start.SerializeToString(&bytes);
  return file_.Write(Record(event, event.generation().step() + 1, kSessionLog, bytes));
}

}  // namespace halfstep::coordinator
