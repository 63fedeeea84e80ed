#include "common/spec/spec_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <utility>

#include "common/text.h"

namespace halfstep {
namespace {

namespace pb = google::protobuf;
using Kind = YamlNode::Kind;

// YAML's spellings: "+3", "1e-3", "10_000".
template <typename Number>
std::optional<Number> Parse(const YamlNode& node) {
  if (node.kind != Kind::kScalar || node.text.starts_with('_')) return std::nullopt;
  std::string text = node.text.substr(node.text.starts_with('+') ? 1 : 0);
  std::erase(text, '_');
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  return whole && std::isfinite(static_cast<double>(number)) ? std::optional(number) : std::nullopt;
}

// Also "2^16" and "2^-24", as loss scales are written.
std::optional<double> ParseReal(const YamlNode& node) {
  if (!node.text.starts_with("2^")) return Parse<double>(node);
  const std::optional<int> exponent = Parse<int>({.kind = node.kind, .text = node.text.substr(2)});
  return exponent && *exponent >= -1022 && *exponent <= 1023
             ? std::optional(std::ldexp(1.0, *exponent))
             : std::nullopt;
}

// Also "2e3" and "2000.0".
std::optional<int64_t> ParseInteger(const YamlNode& node) {
  if (const auto exact = Parse<int64_t>(node)) return exact;
  const auto number = ParseReal(node);
  if (!number || *number != std::trunc(*number) || std::abs(*number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*number);
}

std::string Where(const YamlNode& node) {
  if (node.line == YamlNode::kUnnumbered) return "";
  return node.line > 0 ? fmt::format("line {}: ", node.line) : "--set ";
}

Status Mismatch(const YamlNode& node, const std::string& path, std::string_view wanted) {
  std::string found = node.kind == Kind::kList ? "a list" : "a mapping";
  if (node.kind == Kind::kNull) found = "empty";
  if (node.kind == Kind::kScalar) found = fmt::format("\"{}\"", Abridge(node.text, 60));
  return Invalid("{}{} is {}, but must be {}", Where(node), path, found, wanted);
}

Status CheckText(const YamlNode& node, const std::string& text, const std::string& path) {
  if (IsUtf8(text)) return OkStatus();
  return Invalid("{}{} is not UTF-8; save the file in that encoding", Where(node), path);
}

std::optional<bool> ParseFlag(const YamlNode& node) {
  const std::string word = Lowercase(node.text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

void ReadPlainScalar(const YamlNode& node, pb::Value& value) {
  if (const std::optional<bool> flag = ParseFlag(node)) {
    value.set_bool_value(*flag);
  } else if (const auto number = Parse<double>(node)) {
    value.set_number_value(*number);
  }
}

// For model.config, whose types only the model knows.
Status ReadValue(const YamlNode& node, const std::string& path, pb::Value& value) {
  HS_RETURN_IF_ERROR(CheckText(node, node.key + node.text, path));
  if (node.kind == Kind::kNull) value.set_null_value(pb::NULL_VALUE);
  if (node.kind == Kind::kScalar) value.set_string_value(node.text);
  if (node.kind == Kind::kScalar && !node.quoted) ReadPlainScalar(node, value);
  if (node.kind == Kind::kList) value.mutable_list_value();
  if (node.kind == Kind::kMap) value.mutable_struct_value();
  for (const YamlNode& child : node.children) {
    HS_RETURN_IF_ERROR(ReadValue(
        child, path,
        node.kind == Kind::kList ? *value.mutable_list_value()->add_values()
                                 : (*value.mutable_struct_value()->mutable_fields())[child.key]));
  }
  return OkStatus();
}

Status ReadMessage(const YamlNode& node, const std::string& path, pb::Message& message);

Status ReadField(const YamlNode& node, const std::string& path, const pb::FieldDescriptor* field,
                 pb::Message& message) {
  const pb::Reflection& reflection = *message.GetReflection();
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
    case pb::FieldDescriptor::CPPTYPE_INT64: {
      const std::optional<int64_t> number = ParseInteger(node);
      if (!number) return Mismatch(node, path, "a whole number");
      if (field->cpp_type() == pb::FieldDescriptor::CPPTYPE_INT64) {
        field->is_repeated() ? reflection.AddInt64(&message, field, *number)
                             : reflection.SetInt64(&message, field, *number);
      } else if (std::in_range<int32_t>(*number)) {
        reflection.SetInt32(&message, field, static_cast<int32_t>(*number));
      } else {
        return Mismatch(node, path, "a whole number that fits in 32 bits");
      }
      return OkStatus();
    }
    case pb::FieldDescriptor::CPPTYPE_DOUBLE: {
      const std::optional<double> number = ParseReal(node);
      if (!number) return Mismatch(node, path, "a finite number");
      field->is_repeated() ? reflection.AddDouble(&message, field, *number)
                           : reflection.SetDouble(&message, field, *number);
      return OkStatus();
    }
    case pb::FieldDescriptor::CPPTYPE_BOOL: {
      const std::optional<bool> flag = ParseFlag(node);
      if (!flag) return Mismatch(node, path, "true or false");
      reflection.SetBool(&message, field, *flag);
      return OkStatus();
    }
    case pb::FieldDescriptor::CPPTYPE_STRING:
      if (node.kind != Kind::kScalar) return Mismatch(node, path, "text");
      HS_RETURN_IF_ERROR(CheckText(node, node.text, path));
      field->is_repeated() ? reflection.AddString(&message, field, node.text)
                           : reflection.SetString(&message, field, node.text);
      return OkStatus();
    default:
      HS_CHECK(field->cpp_type() == pb::FieldDescriptor::CPPTYPE_MESSAGE);
      if (!field->is_repeated())
        return ReadMessage(node, path, *reflection.MutableMessage(&message, field));
      const std::string place = fmt::format("{}[{}]", path, reflection.FieldSize(message, field));
      return ReadMessage(node, place, *reflection.AddMessage(&message, field));
  }
}

// Returns the nested keys that a flat one may stand for, as batch_size does for batch.size.
std::vector<std::string> NestedKeysLike(const std::string& key, const pb::Descriptor& type) {
  std::vector<std::string> keys;
  for (int i = 0; i < type.field_count(); ++i) {
    const pb::FieldDescriptor& section = *type.field(i);
    const pb::Descriptor* inner = section.is_repeated() ? nullptr : section.message_type();
    if (inner == nullptr || section.name() == "script" || inner->name() == "Struct") continue;
    for (int j = 0; j < inner->field_count(); ++j) {
      const std::string& name = inner->field(j)->name();
      if (SameKey(name, key) || SameKey(section.name() + "_" + name, key))
        keys.push_back(section.name() + "." + name);
    }
  }
  return keys;
}

StatusOr<const pb::FieldDescriptor*> FindField(const YamlNode& entry, const std::string& path,
                                               const pb::Descriptor& type) {
  std::vector<std::string> names;
  for (int i = 0; i < type.field_count(); ++i) {
    if (SameKey(type.field(i)->name(), entry.key)) return type.field(i);
    names.push_back(type.field(i)->name());
  }
  if (entry.key.find('.') != std::string::npos) {
    return Invalid("{}{} has a dot, but a file nests its keys, as in `schedule: {{kind: cosine}}`",
                   Where(entry), Abridge(path, 100));
  }
  const std::vector<std::string> nested = NestedKeysLike(entry.key, type);
  return Invalid("{}{} is not a known key; {}", Where(entry), Abridge(path, 100),
                 nested.empty() ? Suggest(entry.key, names)
                                : fmt::format("did you mean {}?", fmt::join(nested, " or ")));
}

Status ReadMessage(const YamlNode& node, const std::string& path, pb::Message& message) {
  if (node.kind != Kind::kMap)
    return Mismatch(node, path.empty() ? "the job" : path, "a mapping of keys to values");
  std::vector<const pb::FieldDescriptor*> seen;
  for (const YamlNode& entry : node.children) {
    const std::string entry_path = path.empty() ? entry.key : path + "." + entry.key;
    if (auto* free_form = dynamic_cast<pb::Struct*>(&message)) {
      HS_RETURN_IF_ERROR(CheckText(entry, entry.key, path));
      HS_RETURN_IF_ERROR(
          ReadValue(entry, entry_path, (*free_form->mutable_fields())[Lowercase(entry.key)]));
      continue;
    }
    HS_ASSIGN_OR_RETURN(const pb::FieldDescriptor* field,
                        FindField(entry, entry_path, *message.GetDescriptor()));
    if (std::ranges::find(seen, field) != seen.end())
      return Invalid("{}the key {} is repeated; keep one", Where(entry), entry_path);
    seen.push_back(field);
    if (entry.kind == Kind::kNull) continue;
    const bool many = field->is_repeated() && entry.kind == Kind::kList;
    for (const YamlNode& item : many ? std::span(entry.children) : std::span(&entry, 1)) {
      HS_RETURN_IF_ERROR(ReadField(item, entry_path, field, message));
    }
  }
  return OkStatus();
}

}  // namespace

bool SameKey(const std::string& a, const std::string& b) {
  const auto fold = [](const std::string& key) {
    std::string folded;
    for (size_t i = 0; i < key.size(); ++i) {
      if (i > 0 && std::islower(static_cast<unsigned char>(key[i - 1])) != 0 &&
          std::isupper(static_cast<unsigned char>(key[i])) != 0) {
        folded += '_';
      }
      folded += key[i];
    }
    return Lowercase(folded);
  };
  return Lowercase(a) == Lowercase(b) || fold(a) == fold(b);
}

StatusOr<v1::JobSpec> ReadSpec(const YamlNode& root) {
  v1::JobSpec spec;
  HS_RETURN_IF_ERROR(ReadMessage(root, "", spec));
  return spec;
}

}  // namespace halfstep
