#include "common/report/history_reader.h"

#include <absl/strings/match.h>
#include <simdjson.h>

#include <algorithm>
#include <cmath>

#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep {
namespace {

namespace pb = google::protobuf;
using Element = simdjson::dom::element;

constexpr size_t kMaxLineBytes = 4 << 20;
constexpr int64_t kHistoryBlockBytes = 1 << 18;

bool Fill(Element object, pb::Message& message);

bool FillEnum(std::string_view word, const pb::FieldDescriptor* field, pb::Message& message) {
  const pb::EnumDescriptor& type = *field->enum_type();
  const size_t prefix = type.value(0)->name().rfind('_') + 1;
  int number = 0;
  for (int i = 1; i < type.value_count() && number == 0; ++i) {
    if (absl::EqualsIgnoreCase(absl::string_view(type.value(i)->name()).substr(prefix),
                               {word.data(), word.size()}))
      number = type.value(i)->number();
  }
  message.GetReflection()->SetEnumValue(&message, field, number);
  return true;
}

// The reverse of ToJson, for the types that events have. It sets a single field, and adds to a
// repeated one. False if the value does not fit the field.
bool FillOne(Element value, const pb::FieldDescriptor* field, pb::Message& message) {
  const pb::Reflection& set = *message.GetReflection();
  int64_t whole = 0;
  double real = NAN;
  bool flag = false;
  std::string_view text;
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      if (value.get(whole) != simdjson::SUCCESS || whole < 0 || whole > INT32_MAX) return false;
      return set.SetInt32(&message, field, static_cast<int32_t>(whole)), true;
    case pb::FieldDescriptor::CPPTYPE_INT64:
      if (value.get(whole) != simdjson::SUCCESS || whole < 0 || whole > INT64_MAX / 4) return false;
      return set.SetInt64(&message, field, whole), true;
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      if (!value.is_null() && value.get(real) != simdjson::SUCCESS) return false;
      return set.SetDouble(&message, field, real), true;
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      if (value.get(flag) != simdjson::SUCCESS) return false;
      return set.SetBool(&message, field, flag), true;
    case pb::FieldDescriptor::CPPTYPE_STRING:
      if (value.get(text) != simdjson::SUCCESS) return false;
      field->is_repeated() ? set.AddString(&message, field, std::string(text))
                           : set.SetString(&message, field, std::string(text));
      return true;
    case pb::FieldDescriptor::CPPTYPE_ENUM:
      return value.get(text) == simdjson::SUCCESS && FillEnum(text, field, message);
    default:
      return Fill(value, field->is_repeated() ? *set.AddMessage(&message, field)
                                              : *set.MutableMessage(&message, field));
  }
}

bool FillField(Element value, const pb::FieldDescriptor* field, pb::Message& message) {
  if (!field->is_repeated()) return FillOne(value, field, message);
  if (simdjson::dom::object entries; field->is_map() && value.get(entries) == simdjson::SUCCESS) {
    for (const auto [key, item] : entries) {
      pb::Message& entry = *message.GetReflection()->AddMessage(&message, field);
      entry.GetReflection()->SetString(&entry, entry.GetDescriptor()->map_key(), std::string(key));
      if (!FillOne(item, entry.GetDescriptor()->map_value(), entry)) return false;
    }
    return true;
  }
  simdjson::dom::array items;
  if (field->is_map() || value.get(items) != simdjson::SUCCESS) return false;
  bool fits = true;
  for (const Element item : items) fits = fits && FillOne(item, field, message);
  return fits;
}

bool Fill(Element object, pb::Message& message) {
  simdjson::dom::object members;
  if (object.get(members) != simdjson::SUCCESS) return false;
  const pb::Descriptor& type = *message.GetDescriptor();
  // Keys are written in the order of the fields, so each search starts where the last one ended.
  int next = 0;
  for (const auto [key, value] : members) {
    for (int tried = 0; tried < type.field_count(); ++tried) {
      const pb::FieldDescriptor* field = type.field(next);
      next = next + 1 < type.field_count() ? next + 1 : 0;
      if (field->name() != key) continue;
      if (!FillField(value, field, message)) return false;
      break;
    }
  }
  return true;
}

bool IsBlank(std::string_view line) {
  return WithoutByteOrderMark(line).find_first_not_of(" \t\r") == std::string_view::npos;
}

// Gives `event` no kind if the line has none that is known. False if the line is no event.
bool Parse(simdjson::dom::parser& parser, std::string_view line, v1::Event& event) {
  constexpr double kLatestTime = 1e11;
  line = WithoutByteOrderMark(line);
  Element object;
  std::string_view name;
  if (parser.parse(line.data(), line.size()).get(object) != simdjson::SUCCESS ||
      object["event"].get(name) != simdjson::SUCCESS)
    return false;
  event.Clear();
  if (double time = 0;
      object["time"].get(time) == simdjson::SUCCESS && time > 0 && time < kLatestTime)
    event.mutable_time()->set_seconds(static_cast<int64_t>(time));
  // Nearly every line is an attempt.
  if (name == "attempt") return Fill(object, *event.mutable_attempt());
  const pb::FieldDescriptor* kind = v1::Event::descriptor()->FindFieldByName(Lowercase(name));
  return kind == nullptr || kind->containing_oneof() == nullptr || FillOne(object, kind, event);
}

Status ReadWhole(const Path& path, const EventReader& reader) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  HistoryCursor cursor;
  HS_RETURN_IF_ERROR(ReadHistoryLines(file, cursor, reader));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  std::string rest(std::clamp<int64_t>(size - cursor.bytes, 0, kMaxLineBytes), ' ');
  HS_RETURN_IF_ERROR(file.ReadAt(cursor.bytes, std::as_writable_bytes(std::span(rest))));
  if (IsBlank(rest)) return OkStatus();
  simdjson::dom::parser parser;
  if (v1::Event last; Parse(parser, rest, last)) return reader(last), OkStatus();
  return cursor.lines > 0 ? OkStatus() : Invalid("{} is not a job's history", path.string());
}

}  // namespace

Status ReadHistoryLines(const File& file, HistoryCursor& cursor, const EventReader& reader) {
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  simdjson::dom::parser parser;
  v1::Event event;
  std::string pending;
  for (int64_t offset = cursor.bytes; offset < size;) {
    const size_t kept = pending.size();
    pending.resize(kept + std::min(kHistoryBlockBytes, size - offset));
    const std::span block = std::span(pending).subspan(kept);
    HS_RETURN_IF_ERROR(file.ReadAt(offset, std::as_writable_bytes(block)));
    offset += std::ssize(block);
    size_t start = 0;
    for (size_t end = 0; (end = pending.find('\n', start)) != std::string::npos; start = end + 1) {
      if (const std::string_view line(&pending[start], end - start); !IsBlank(line)) {
        if (!Parse(parser, line, event))
          return Invalid("{}: line {} is not an event of a job's history", file.path().string(),
                         cursor.lines + 1);
        reader(event);
      }
      cursor = {cursor.bytes + static_cast<int64_t>(end + 1 - start), cursor.lines + 1};
    }
    pending.erase(0, start);
    if (pending.size() > kMaxLineBytes)
      return Invalid("{}: line {} is over the limit of 4 MiB", file.path().string(),
                     cursor.lines + 1);
  }
  return OkStatus();
}

Status ReadHistoryFile(const Path& path, const EventReader& reader) {
  const Status status = ReadWhole(path, reader);
  return status.ok() ? status : Invalid("{}", Message(status));
}

}  // namespace halfstep
