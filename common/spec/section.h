// Checks the keys of one part of a job, and fills in their defaults.
#pragma once

#include <google/protobuf/message.h>
#include <google/protobuf/reflection.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "common/status.h"
#include "common/text.h"

namespace halfstep {

inline constexpr double kMaxSteps = 1e12;
inline constexpr size_t kMaxNameBytes = 128;

// The interval in which a key's value must lie. Each end is included unless it is open.
struct Bounds {
  double least;
  double most;
  bool open_below = false;
  bool open_above = false;

  bool Contains(double value) const {
    return (open_below ? value > least : value >= least) &&
           (open_above ? value < most : value <= most);
  }
  std::string Describe() const {
    return fmt::format("{} {} and {} {}", open_below ? "above" : "at least", least,
                       open_above ? "below" : "at most", most);
  }
};

inline constexpr Bounds kFraction{0, 1, false, true};
inline constexpr Bounds kNotNegative{0, 1e30};

// Resolves the keys of one section, and keeps the first fault in `status`.
class Section {
 public:
  Section(google::protobuf::Message* message, std::string prefix, Status& status)
      : message_(*message), prefix_(std::move(prefix)), status_(status) {}

  // Checks that the number `key` is within `bounds`, or sets it to `fallback` if it is unset.
  void Number(const std::string& key, std::optional<double> fallback, Bounds bounds) {
    const google::protobuf::FieldDescriptor* field = Field(key);
    if (!message_.GetReflection()->HasField(message_, field)) {
      if (fallback) Set(field, *fallback);
    } else if (const double value = Get(field); !bounds.Contains(value)) {
      Refuse(key, "is {}, but must be {}", value, bounds.Describe());
    }
  }

  // Checks that `key` is one of `choices`, and puts it in lower case. The first choice is the
  // default.
  void Choice(const std::string& key, const std::vector<std::string>& choices) {
    const std::string given = message_.GetReflection()->GetString(message_, Field(key));
    const std::string choice = given.empty() ? choices.front() : Lowercase(given);
    if (std::ranges::find(choices, choice) == choices.end()) {
      Refuse(key, "is \"{}\", which is not known; {}", given, Suggest(given, choices));
    }
    message_.GetReflection()->SetString(&message_, Field(key), choice);
  }

  // Checks that `key` names a row of `table`, and puts it in lower case. The first row is the
  // default.
  template <typename Row, size_t kSize>
  void Choice(const std::string& key, const std::array<Row, kSize>& table) {
    std::vector<std::string> names(kSize);
    std::ranges::transform(table, names.begin(),
                           [](const Row& row) { return std::string(row.name); });
    Choice(key, names);
  }

  // Checks that `key` is a list of printable globs, within the limits on number and length.
  void Globs(const std::string& key) {
    constexpr int kMaxGlobs = 1000;
    const auto globs =
        message_.GetReflection()->GetRepeatedFieldRef<std::string>(message_, Field(key));
    if (globs.size() > kMaxGlobs) Refuse(key, "lists {}; the limit is {}", globs.size(), kMaxGlobs);
    for (const std::string& glob : globs) {
      if (glob.size() > kMaxNameBytes || Printable(glob) != glob)
        Refuse(key, "holds a glob with a control character or over {} bytes", kMaxNameBytes);
    }
  }

  // Resolves the section's `every_steps` and `per_epoch`.
  void Interval() {
    Number("per_epoch", std::nullopt, {0, 1e6, true});
    Number("every_steps",
           message_.GetReflection()->HasField(message_, Field("per_epoch")) ? 0 : 500,
           {0, kMaxSteps});
  }

  // Records an error about `key`, unless an earlier error is recorded. `format` continues the
  // sentence.
  template <typename... Args>
  void Refuse(std::string_view key, fmt::format_string<Args...> format, Args&&... args) {
    status_.Update(
        Invalid("{}{} {}", prefix_, key, fmt::format(format, std::forward<Args>(args)...)));
  }

 private:
  const google::protobuf::FieldDescriptor* Field(const std::string& key) const {
    const google::protobuf::FieldDescriptor* field = message_.GetDescriptor()->FindFieldByName(key);
    HS_CHECK(field != nullptr);
    return field;
  }

  double Get(const google::protobuf::FieldDescriptor* field) const {
    const google::protobuf::Reflection& reflection = *message_.GetReflection();
    switch (field->cpp_type()) {
      case google::protobuf::FieldDescriptor::CPPTYPE_INT32:
        return reflection.GetInt32(message_, field);
      case google::protobuf::FieldDescriptor::CPPTYPE_INT64:
        return static_cast<double>(reflection.GetInt64(message_, field));
      default:
        return reflection.GetDouble(message_, field);
    }
  }

  void Set(const google::protobuf::FieldDescriptor* field, double value) {
    const google::protobuf::Reflection& reflection = *message_.GetReflection();
    switch (field->cpp_type()) {
      case google::protobuf::FieldDescriptor::CPPTYPE_INT32:
        return reflection.SetInt32(&message_, field, static_cast<int32_t>(value));
      case google::protobuf::FieldDescriptor::CPPTYPE_INT64:
        return reflection.SetInt64(&message_, field, static_cast<int64_t>(value));
      default:
        return reflection.SetDouble(&message_, field, value);
    }
  }

  google::protobuf::Message& message_;
  std::string prefix_;
  Status& status_;
};

}  // namespace halfstep
