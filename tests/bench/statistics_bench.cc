// What the monitors add to a step: the peak at every step, and the segments' statistics at some.
// And what the update's checksums add.
//
//   statistics_bench [auto|cpu|cuda]

#include <absl/time/clock.h>

#include <algorithm>
#include <array>

#include "common/process/command_line.h"
#include "common/spec/spec.h"
#include "worker/engine/back_ends.h"
#include "worker/tools/trial.h"

namespace halfstep {
namespace {

struct Shape {
  const char* name;
  int layers;
  int width;
  int heads;
  int batch;
  int length;
  int rounds;
};

StatusOr<v1::JobSpec> JobOf(const Shape& shape) {
  v1::JobSpec spec;
  auto& config = *spec.mutable_model()->mutable_config()->mutable_fields();
  config["model_type"].set_string_value("gpt2");
  for (const auto& [key, value] : {std::pair("n_layer", shape.layers),
                                   {"n_embd", shape.width},
                                   {"n_head", shape.heads},
                                   {"n_positions", shape.length},
                                   {"vocab_size", 256},
                                   {"resid_pdrop", 0},
                                   {"embd_pdrop", 0},
                                   {"attn_pdrop", 0}}) {
    config[key].set_number_value(value);
  }
  spec.mutable_batch()->set_size(shape.batch);
  return ResolveProbeSpec(spec);
}

StatusOr<double> SecondsOfStep(Device& device, Trial& trial) {
  const absl::Time start = absl::Now();
  HS_RETURN_IF_ERROR(trial.Attempt().status());
  trial.Apply(0);
  HS_RETURN_IF_ERROR(device.Synchronize());
  return absl::ToDoubleSeconds(absl::Now() - start);
}

Status TimeMonitors(Device& device, const Shape& shape) {
  HS_ASSIGN_OR_RETURN(const v1::JobSpec spec, JobOf(shape));
  HS_ASSIGN_OR_RETURN(Trial trial, Trial::Start(device, spec));
  HS_RETURN_IF_ERROR(trial.FindScale());
  // Each round takes one step of each kind, starting at a different one, and gives two ratios.
  std::array<std::vector<double>, 2> ratios;
  for (int round = 0; round < shape.rounds; ++round) {
    std::array<double, 3> seconds{};
    for (int turn = round; turn < round + 3; ++turn) {
      trial.task().set_wants_peak(turn % 3 > 0);
      trial.task().set_wants_segments(turn % 3 > 1);
      HS_ASSIGN_OR_RETURN(seconds[turn % 3], SecondsOfStep(device, trial));
    }
    for (const int kind : {0, 1}) ratios[kind].push_back(seconds[kind + 1] / seconds[0]);
  }
  for (std::vector<double>& some : ratios) std::ranges::sort(some);
  const double peak = 100 * (ratios[0][shape.rounds / 2] - 1);
  const double sampled = 100 * (ratios[1][shape.rounds / 2] - 1);
  fmt::print(
      "{}: the peak {:+.1f}%, a sampled step {:+.1f}%, and at the default interval {:+.1f}%\n",
      shape.name, peak, sampled,
      peak + (sampled - peak) / static_cast<double>(spec.statistics().every_steps()));
  return OkStatus();
}

// The checksums change only the update, so timing that alone keeps the rest's noise out.
Status TimeChecksums(Device& device, const Shape& shape) {
  HS_ASSIGN_OR_RETURN(v1::JobSpec spec, JobOf(shape));
  HS_ASSIGN_OR_RETURN(Trial checked, Trial::Start(device, spec));
  spec.mutable_workers()->set_compare_every_steps(0);
  HS_ASSIGN_OR_RETURN(Trial plain, Trial::Start(device, spec));
  std::vector<double> shares;
  for (int round = 0; round < shape.rounds; ++round) {
    std::vector<absl::Duration> updates;
    const absl::Time start = absl::Now();
    for (Trial* trial : {&checked, &plain}) {
      HS_RETURN_IF_ERROR(trial->Attempt().status());
      const absl::Time attempted = absl::Now();
      trial->Apply(0);
      HS_RETURN_IF_ERROR(device.Synchronize());
      updates.push_back(absl::Now() - attempted);
    }
    shares.push_back(absl::FDivDuration(updates[0] - updates[1], (absl::Now() - start) / 2));
  }
  std::ranges::sort(shares);
  fmt::print("{}: the checksums {:+.2f}%\n", shape.name, 100 * shares[shape.rounds / 2]);
  return OkStatus();
}

Status Run(const char* device_name) {
  HS_ASSIGN_OR_RETURN(const OpenedDevice opened, OpenDevice({.name = device_name, .threads = 1}));
  fmt::print("{}\n", opened.device->traits().description);
  for (const Shape& shape :
       {Shape{"tiny", 4, 128, 4, 12, 64, 301}, Shape{"small", 6, 384, 6, 8, 256, 21}}) {
    HS_RETURN_IF_ERROR(TimeMonitors(*opened.device, shape));
    HS_RETURN_IF_ERROR(TimeChecksums(*opened.device, shape));
  }
  return OkStatus();
}

}  // namespace
}  // namespace halfstep

int main(int argc, char** argv) {
  return halfstep::Conclude("statistics_bench", halfstep::Run(argc > 1 ? argv[1] : "auto"));
}
