#include "cli/local/history_reader.h"

#include <algorithm>
#include <cmath>

#include "common/spec/json.h"
#include "common/spec/words.h"

namespace halfstep::cli {
namespace {

namespace pb = google::protobuf;

constexpr size_t kMaxLineBytes = 4 << 20;
constexpr int kMaxDepth = 8;

bool Fill(const Json& object, pb::Message& message);

// The reverse of ToJson, for the types that events have. False if the value does not fit the field.
bool Fill(const Json& value, const pb::FieldDescriptor* field, pb::Message& message) {
  const pb::Reflection& set = *message.GetReflection();
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      if (!value.is_number_integer() || value < 0 || value > INT32_MAX) return false;
      return set.SetInt32(&message, field, value), true;
    case pb::FieldDescriptor::CPPTYPE_INT64:
      if (!value.is_number_integer() || value < 0 || value > INT64_MAX / 4) return false;
      return set.SetInt64(&message, field, value), true;
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      if (!value.is_number() && !value.is_null()) return false;
      return set.SetDouble(&message, field, value.is_null() ? NAN : value.get<double>()), true;
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      if (!value.is_boolean()) return false;
      return set.SetBool(&message, field, value), true;
    case pb::FieldDescriptor::CPPTYPE_STRING:
      if (field->is_repeated()) {
        return value.is_array() && std::ranges::all_of(value, [&](const Json& item) {
                 return item.is_string() && (set.AddString(&message, field, item), true);
               });
      }
      if (!value.is_string()) return false;
      return set.SetString(&message, field, value), true;
    case pb::FieldDescriptor::CPPTYPE_ENUM:
      if (!value.is_string()) return false;
      set.SetEnumValue(&message, field, 0);
      for (int i = 0; i < field->enum_type()->value_count(); ++i) {
        const int number = field->enum_type()->value(i)->number();
        if (WordFor(*field->enum_type(), number) == Lowercase(value.get<std::string>()))
          set.SetEnumValue(&message, field, number);
      }
      return true;
    default:
      if (field->is_map()) {
        bool fits = value.is_object();
        for (const auto& [key, item] : value.items())
          fits = fits && Fill({{"key", key}, {"value", item}}, *set.AddMessage(&message, field));
        return fits;
      }
      if (!field->is_repeated()) return Fill(value, *set.MutableMessage(&message, field));
      return value.is_array() && std::ranges::all_of(value, [&](const Json& item) {
               return Fill(item, *set.AddMessage(&message, field));
             });
  }
}

bool Fill(const Json& object, pb::Message& message) {
  if (!object.is_object()) return false;
  for (const auto& [key, value] : object.items()) {
    const pb::FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(key);
    if (field != nullptr && !Fill(value, field, message)) return false;
  }
  return true;
}

bool IsBlank(std::string_view line) {
  return WithoutByteOrderMark(line).find_first_not_of(" \t\r") == std::string_view::npos;
}

// An event of no kind, if the line has none that is known.
std::optional<v1::Event> Parse(std::string_view line) {
  v1::Event event;
  const auto shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
    return depth <= kMaxDepth;
  };
  const Json object = Json::parse(line, shallow, /*allow_exceptions=*/false);
  if (!object.is_object() || !object.contains("event") || !object["event"].is_string())
    return std::nullopt;
  const pb::FieldDescriptor* kind =
      v1::Event::descriptor()->FindFieldByName(Lowercase(object["event"].get<std::string>()));
  if (kind != nullptr && kind->containing_oneof() != nullptr && !Fill(object, kind, event))
    return std::nullopt;
  return event;
}

Status Read(const Path& path, const std::function<void(const v1::Event&)>& reader) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  std::string pending;
  int64_t number = 1;
  for (int64_t offset = 0; offset < size;) {
    std::string block(std::min<int64_t>(1 << 16, size - offset), ' ');
    HS_RETURN_IF_ERROR(file.ReadAt(offset, std::as_writable_bytes(std::span(block))));
    offset += std::ssize(block);
    pending += block;
    size_t start = 0;
    for (size_t end = 0; (end = pending.find('\n', start)) != std::string::npos;
         start = end + 1, ++number) {
      const std::string_view line = std::string_view(pending).substr(start, end - start);
      if (IsBlank(line)) continue;
      const std::optional<v1::Event> event = Parse(line);
      if (!event)
        return Invalid("{}: line {} is not an event of a job's history", path.string(), number);
      reader(*event);
    }
    pending.erase(0, start);
    if (pending.size() > kMaxLineBytes)
      return Invalid("{}: line {} is over the limit of 4 MiB", path.string(), number);
  }
  if (IsBlank(pending)) return OkStatus();
  const std::optional<v1::Event> last = Parse(pending);
  if (!last && number == 1) return Invalid("{} is not a job's history", path.string());
  if (last) reader(*last);
  return OkStatus();
}

}  // namespace

Status ReadHistoryFile(const Path& path, const std::function<void(const v1::Event&)>& reader) {
  const Status status = Read(path, reader);
  return status.ok() ? status : Invalid("{}", Message(status));
}

}  // namespace halfstep::cli
