#include "common/spec/json.h"

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/timestamp.pb.h>

#include <cmath>
#include <map>

#include "common/spec/words.h"
#include "common/status.h"

namespace halfstep {
namespace {

namespace pb = google::protobuf;

Json Number(double value) {
  if (!std::isfinite(value)) return nullptr;
  if (std::abs(value) <= 0x1p53 && value == std::trunc(value)) return static_cast<int64_t>(value);
  return value;
}

Json FromValue(const pb::Value& value) {
  switch (value.kind_case()) {
    case pb::Value::kNumberValue:
      return Number(value.number_value());
    case pb::Value::kStringValue:
      return value.string_value();
    case pb::Value::kBoolValue:
      return value.bool_value();
    case pb::Value::kStructValue:
      return ToJson(value.struct_value());
    case pb::Value::kListValue: {
      Json list = Json::array();
      for (const pb::Value& item : value.list_value().values()) list.push_back(FromValue(item));
      return list;
    }
    default:
      return nullptr;
  }
}

Json FromStruct(const pb::Struct& fields) {
  std::map<std::string, Json> sorted;
  for (const auto& [key, value] : fields.fields()) sorted.emplace(key, FromValue(value));
  return Json::object_t(sorted.begin(), sorted.end());
}

// Element `index` of a repeated field, or a single field if it is negative.
Json FromField(const pb::Message& message, const pb::FieldDescriptor* field, int index) {
  const pb::Reflection& get = *message.GetReflection();
  const bool one = index < 0;
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      return one ? get.GetInt32(message, field) : get.GetRepeatedInt32(message, field, index);
    case pb::FieldDescriptor::CPPTYPE_INT64:
      return one ? get.GetInt64(message, field) : get.GetRepeatedInt64(message, field, index);
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      return Number(one ? get.GetDouble(message, field)
                        : get.GetRepeatedDouble(message, field, index));
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      return one ? get.GetBool(message, field) : get.GetRepeatedBool(message, field, index);
    case pb::FieldDescriptor::CPPTYPE_STRING:
      return one ? get.GetString(message, field) : get.GetRepeatedString(message, field, index);
    case pb::FieldDescriptor::CPPTYPE_ENUM:
      return WordFor(*field->enum_type(), one ? get.GetEnumValue(message, field)
                                              : get.GetRepeatedEnumValue(message, field, index));
    default:
      HS_CHECK(field->cpp_type() == pb::FieldDescriptor::CPPTYPE_MESSAGE);
      return ToJson(one ? get.GetMessage(message, field)
                        : get.GetRepeatedMessage(message, field, index));
  }
}

Json FromMap(const pb::Message& message, const pb::FieldDescriptor* field) {
  std::map<std::string, Json> sorted;
  for (int i = 0; i < message.GetReflection()->FieldSize(message, field); ++i) {
    const Json entry = FromField(message, field, i);
    sorted.emplace(entry.value("key", ""), entry.value("value", Json(0)));
  }
  return Json::object_t(sorted.begin(), sorted.end());
}

}  // namespace

Json ToJson(const pb::Message& message) {
  if (const auto* fields = dynamic_cast<const pb::Struct*>(&message)) return FromStruct(*fields);
  if (const auto* time = dynamic_cast<const pb::Timestamp*>(&message)) {
    const int64_t microseconds = time->seconds() * 1'000'000 + time->nanos() / 1000;
    return static_cast<double>(microseconds) / 1e6;
  }
  Json object = Json::object();
  const pb::Reflection& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const pb::FieldDescriptor* field = message.GetDescriptor()->field(i);
    // Like a section that is left out.
    if (field->is_repeated() && field->message_type() != nullptr &&
        reflection.FieldSize(message, field) == 0)
      continue;
    if (field->is_map()) {
      object[field->name()] = FromMap(message, field);
    } else if (field->is_repeated()) {
      Json& list = object[field->name()] = Json::array();
      for (int j = 0; j < reflection.FieldSize(message, field); ++j) {
        list.push_back(FromField(message, field, j));
      }
    } else if (!field->has_presence() || reflection.HasField(message, field)) {
      object[field->name()] = FromField(message, field, -1);
    }
  }
  return object;
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string HistoryLine(const v1::Event& event) {
  const pb::FieldDescriptor* kind = v1::Event::descriptor()->FindFieldByNumber(event.kind_case());
  Json line = {{"event", kind == nullptr ? "unknown" : kind->name()},
               {"time", ToJson(event.time())}};
  if (kind != nullptr) line.update(FromField(event, kind, -1));
  std::string text;
  for (const auto& [key, value] : line.items()) {
    text += fmt::format("{}\"{}\": {}", text.empty() ? "{" : ", ", key, Dump(value));
  }
  return text + "}";
}

}  // namespace halfstep
