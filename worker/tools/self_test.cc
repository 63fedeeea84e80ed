#include "worker/tools/self_test.h"

#include <absl/time/clock.h>

#include <cmath>
#include <future>
#include <map>

#include "common/spec/spec.h"
#include "worker/engine/back_ends.h"
#include "worker/tools/trial.h"

namespace halfstep {
namespace {

constexpr std::chrono::seconds kAllReduceTimeout(60);

using Gradients = std::map<std::string, std::vector<float>>;

StatusOr<v1::JobSpec> SmallJob(const Recipe& recipe) {
  v1::JobSpec spec;
  auto& config = *spec.mutable_model()->mutable_config()->mutable_fields();
  config["model_type"].set_string_value("gpt2");
  // The sequence is more than one tile of attention.
  for (const auto& [key, value] : std::map<std::string, double>{{"n_layer", 1},
                                                                {"n_embd", 64},
                                                                {"n_head", 1},
                                                                {"n_positions", 70},
                                                                {"vocab_size", 101},
                                                                {"initializer_range", 0.1}}) {
    config[key].set_number_value(value);
  }
  spec.mutable_batch()->set_size(1);
  spec.mutable_optimizer()->set_eps(0.01);  // So that the update does not amplify rounding.
  spec.mutable_precision()->set_recipe(std::string(recipe.name));
  spec.mutable_loss_scale()->set_initial(1024);
  return ResolveProbeSpec(spec);
}

// Of the second step, so that they depend on the update too.
StatusOr<Gradients> TrainBriefly(Device& device, const Recipe& recipe) {
  HS_ASSIGN_OR_RETURN(const v1::JobSpec spec, SmallJob(recipe));
  HS_ASSIGN_OR_RETURN(Trial trial, Trial::Start(device, spec));
  HS_RETURN_IF_ERROR(trial.Attempt().status());
  trial.Apply(0.01);
  HS_ASSIGN_OR_RETURN(const worker::v1::Trained trained, trial.Attempt());

  Gradients gradients = {{"the norm", {static_cast<float>(trained.grad_norm())}}};
  if (trained.has_stored_peak())
    gradients["the peak"] = {static_cast<float>(trained.stored_peak())};
  for (const Segment& segment : trial.workload().model->segments()) {
    for (const Parameter* parameter : segment.parameters) {
      HS_ASSIGN_OR_RETURN(gradients[parameter->name], trial.UnscaledGradient(*parameter));
    }
  }
  return gradients;
}

Status MeetAll(Rendezvous& rendezvous, const std::string& name, int rank, int size) {
  rendezvous.Set(fmt::format("{}/{}", name, rank), "");
  for (int peer = 0; peer < size; ++peer)
    HS_RETURN_IF_ERROR(rendezvous.Get(fmt::format("{}/{}", name, peer)).status());
  return OkStatus();
}

double RelativeDifference(const std::vector<float>& actual, const std::vector<float>& expected) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    difference += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(difference / size);
}

}  // namespace

StatusOr<double> TimeAllReduce(Device& device, const std::shared_ptr<Rendezvous>& rendezvous,
                               int rank, int size, const std::string& host, int64_t bytes) {
  // Small whole numbers, whose sum is exact in any order.
  std::vector<float> values(bytes / sizeof(float));
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 1000 + rank % 2);
  const Array array = device.Allocate(DType::kF32, 1, std::ssize(values));
  HS_RETURN_IF_ERROR(device.Synchronize());
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<Communicator> communicator,
                      Connect(device, rendezvous, rank, size, host));
  absl::Duration quickest = absl::InfiniteDuration();
  for (int round = 0; round < 4; ++round) {
    device.Upload(std::as_bytes(std::span(values)), array);
    HS_RETURN_IF_ERROR(device.Synchronize());
    // A rank that began late would count its head start as speed.
    HS_RETURN_IF_ERROR(MeetAll(*rendezvous, fmt::format("round-{}", round), rank, size));
    const absl::Time start = absl::Now();
    communicator->AllReduce(array);
    communicator->Join();
    HS_RETURN_IF_ERROR(device.Synchronize());
    HS_RETURN_IF_ERROR(communicator->status());
    quickest = std::min(quickest, absl::Now() - start);
  }
  HS_RETURN_IF_ERROR(device.Download(array, std::as_writable_bytes(std::span(values))));
  // A rank that closed early would abort a collective that its peers are still in.
  HS_RETURN_IF_ERROR(MeetAll(*rendezvous, "done", rank, size));
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t expected = i % 1000 * size + size / 2;
    if (values[i] != static_cast<float>(expected))
      return Error(StatusCode::kInternal, "rank {} got {} for {}", rank, values[i], expected);
  }
  return absl::ToDoubleSeconds(quickest);
}

StatusOr<std::string> CompareWithCpu(Device& device) {
  HS_ASSIGN_OR_RETURN(const OpenedDevice cpu, OpenDevice({.name = "cpu", .threads = 1}));
  std::string summary = "gradients differ from a one-thread CPU's by at most";
  for (const Recipe& recipe : kRecipes) {
    HS_ASSIGN_OR_RETURN(const Gradients expected, TrainBriefly(*cpu.device, recipe));
    HS_ASSIGN_OR_RETURN(const Gradients actual, TrainBriefly(device, recipe));
    const double tolerance = recipe.activations == DType::kF32   ? 1e-4
                             : recipe.activations == DType::kF16 ? 1e-2
                                                                 : 5e-2;
    double worst = 0;
    for (const auto& [name, values] : expected) {
      const double difference = RelativeDifference(actual.at(name), values);
      if (!(difference <= tolerance)) {
        return Error(StatusCode::kInternal,
                     "under {}, the gradient of {} differs from the CPU's by {:.1e}", recipe.name,
                     name, difference);
      }
      worst = std::max(worst, difference);
    }
    summary += fmt::format(" {:.0e} in {},", worst, recipe.name);
  }
  summary.pop_back();
  return summary;
}

StatusOr<std::string> TryAllReduce(std::span<Device* const> devices) {
  // In one process, one store serves all.
  const auto rendezvous =
      std::make_shared<Rendezvous>([](const std::string&, const std::string&) {});
  const auto size = static_cast<int>(devices.size());
  std::vector<std::future<Status>> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      Status status =
          TimeAllReduce(*devices[rank], rendezvous, rank, size, "127.0.0.1", 1 << 20).status();
      if (!status.ok()) rendezvous->Cancel();
      return status;
    });
  }
  Status status;
  for (std::future<Status>& rank : ranks) {
    if (rank.wait_for(kAllReduceTimeout) == std::future_status::timeout) {
      status.Update(absl::DeadlineExceededError("it hung for a minute; run with NCCL_DEBUG=INFO"));
      rendezvous->Cancel();
    }
    // The rank that failed first says more than those that it then cancelled.
    const Status ended = rank.get();
    if (status.ok() || (absl::IsUnavailable(status) && !ended.ok())) status = ended;
  }
  HS_RETURN_IF_ERROR(status);
  return fmt::format("{} ranks summed 1 MiB correctly", size);
}

}  // namespace halfstep
