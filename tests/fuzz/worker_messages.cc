// Raw bytes would hardly ever name the task in hand. So the input is a script: workers say what
// they should, but for the fields that it spoils.

#include <array>
#include <cmath>

#include "common/spec/json.h"
#include "tests/coordinator/fake_world.h"
#include "tests/fuzz/targets.h"

namespace halfstep::fuzz {
namespace {

namespace pb = google::protobuf;

class Script {
 public:
  explicit Script(std::string_view bytes) : bytes_(bytes.substr(0, 1000)) {}

  bool ended() const { return bytes_.empty(); }
  int Below(size_t bound) {
    if (ended()) return 0;
    const auto byte = static_cast<uint8_t>(bytes_.front());
    bytes_.remove_prefix(1);
    return static_cast<int>(byte % bound);
  }
  template <typename T, size_t kSize>
  T OneOf(const std::array<T, kSize>& values) {
    return values[Below(kSize)];
  }

  // Gives one field, at any depth, an awkward value.
  void Spoil(pb::Message& message) {
    const pb::Reflection& set = *message.GetReflection();
    std::vector<const pb::FieldDescriptor*> fields;
    set.ListFields(message, &fields);
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i)
      fields.push_back(message.GetDescriptor()->field(i));
    if (fields.empty()) return;
    const pb::FieldDescriptor* field = fields[Below(fields.size())];
    if (field->message_type() != nullptr)
      return Spoil(field->is_repeated() ? *set.AddMessage(&message, field)
                                        : *set.MutableMessage(&message, field));
    if (field->is_repeated()) return;
    const int64_t number =
        OneOf(std::array<int64_t, 8>{0, 1, -1, 3, 15, INT32_MAX, INT64_MAX, INT64_MIN});
    switch (field->cpp_type()) {
      case pb::FieldDescriptor::CPPTYPE_INT32:
        return set.SetInt32(&message, field, static_cast<int32_t>(number));
      case pb::FieldDescriptor::CPPTYPE_INT64:
        return set.SetInt64(&message, field, number);
      case pb::FieldDescriptor::CPPTYPE_UINT64:
        return set.SetUInt64(&message, field, number);
      case pb::FieldDescriptor::CPPTYPE_ENUM:
        return set.SetEnumValue(&message, field, static_cast<int32_t>(number));
      case pb::FieldDescriptor::CPPTYPE_BOOL:
        return set.SetBool(&message, field, number != 0);
      case pb::FieldDescriptor::CPPTYPE_DOUBLE:
        return set.SetDouble(
            &message, field,
            OneOf(std::array<double, 7>{0, -1, 5e-324, 1e308, NAN, INFINITY, -INFINITY}));
      default:
        return set.SetString(
            &message, field,
            OneOf(std::array<std::string, 4>{"", "../x", "{}\x1b[2J\n", std::string(9999, 'x')}));
    }
  }

 private:
  std::string_view bytes_;
};

void Rejoin(coordinator::FakeWorld& world, coordinator::WorkerId id, Script& script) {
  worker::v1::RejoinInfo rejoin_info =
      world.workers.at(id).session.rejoin_info().value_or(worker::v1::RejoinInfo());
  script.Spoil(rejoin_info);
  script.Below(2) == 0 ? world.Lose(id) : world.Restart(true);
  world.Reconnect(id, &rejoin_info);
}

}  // namespace

bool PlayWorkers(std::string_view bytes) {
  Script script(bytes);
  coordinator::FakeWorld world;
  world.slow_disk = true;
  const std::string job = world.Submit(
      "steps: 12 data {valid: 'v'} validate {every_steps: 4} checkpoint {every_steps: 3} "
      "precision {reduce: 'fp16'} workers {compare_every_steps: 2}");
  for (int turn = 0; !script.ended(); ++turn) {
    while (world.workers.size() < 2) world.Join();
    const coordinator::WorkerId id = std::next(world.workers.begin(), turn % 2)->first;
    const int move = script.Below(8);
    if (move == 1) {
      Rejoin(world, id, script);
    } else if (move == 2) {
      worker::v1::ConnectRequest message;
      script.Spoil(message);
      world.Say(id, message);
    } else if (world.workers.at(id).plan) {
      worker::v1::Report report = world.Finish(id);
      for (int i = 3; i < move; ++i) script.Spoil(report);
      world.Report(id, report);
    } else {
      world.FinishWriting();
      world.Pass(absl::Seconds(1));
    }
  }
  // Whatever it was told, the coordinator must store only what it can read and print.
  for (auto& [path, manifest] : world.disk) {
    if (manifest.has_state()) testing::Must(CheckManifest(manifest));
  }
  for (const v1::Event& event : world.events) {
    if (HistoryLine(event).size() > 64 << 10) throw std::runtime_error("an event has no bound");
  }
  return world.job(job).state() == v1::JOB_STATE_SUCCEEDED;
}

}  // namespace halfstep::fuzz
