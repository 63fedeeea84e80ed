#include "worker/engine/pipeline/pipeline.h"

namespace halfstep {
namespace {

void KeepOnlyShapes(Bundle& bundle) {
  for (Variable* variable : {&bundle.hidden, &bundle.memory}) {
    variable->value.memory.reset();
    variable->value.data = nullptr;
  }
  bundle.scores = {};
}

}  // namespace

Pipeline::Pipeline(Device& device, const Model& model, const ParallelRank& parallel, Range segments)
    : device_(device), stages_(parallel.stages), stage_(parallel.stage), segments_(segments) {
  for (int flight = stage_; flight < stages_; ++flight)
    flights_.emplace_back(device, model, segments);
  if (stages_ > 1) transport_.emplace(device, model);
}

void Pipeline::BeginMonitors(TensorMonitors::Watch watch, kernels::TensorStats* table,
                             int64_t size) {
  for (InFlight& flight : flights_) flight.runner.monitors().Begin(watch, table, size);
}

void Pipeline::Release() {
  outgoing_.clear();
  for (InFlight& flight : flights_) {
    flight.runner.Release();
    flight.input = flight.output = {};
  }
}

Status Pipeline::Begin(const Job& job, int64_t micro_batch) {
  StageRunner& runner = InFlightOf(micro_batch).runner;
  runner.batch().Clear();
  HS_RETURN_IF_ERROR(job.load(micro_batch, runner.batch()));
  runner.Begin(job.options);
  return OkStatus();
}

Status Pipeline::Forward(const Job& job, int64_t micro_batch) {
  const bool is_last = stage_ + 1 == stages_;
  if (stage_ == 0) HS_RETURN_IF_ERROR(Begin(job, micro_batch));
  // The head writes its gradients as it goes.
  if (is_last && job.reducer != nullptr)
    job.reducer->BeginMicroBatch(micro_batch + 1 == job.micro_batches);
  if (job.clock != nullptr) job.clock->Enter(PhaseClock::kForward);
  InFlight& flight = InFlightOf(micro_batch);
  flight.output = flight.runner.Run(flight.input);
  if (!is_last) outgoing_ = transport_->Pack(flight.output, flight.runner.staged(), segments_.end);
  if (is_last && job.sums)
    device_.Run(kernels::ColumnSum{.in = flight.output.scores,
                                   .out = job.sums.Rows({micro_batch, micro_batch + 1})});
  KeepOnlyShapes(flight.input);
  KeepOnlyShapes(flight.output);
  return OkStatus();
}

void Pipeline::Backward(const Job& job, int64_t micro_batch) {
  if (stage_ + 1 < stages_ && job.reducer != nullptr)
    job.reducer->BeginMicroBatch(micro_batch + 1 == job.micro_batches);
  if (job.clock != nullptr) job.clock->Enter(PhaseClock::kBackward);
  InFlight& flight = InFlightOf(micro_batch);
  flight.runner.Backward(job.reducer);
  if (stage_ > 0)
    outgoing_ = transport_->PackGradients(flight.runner.tape(), flight.input, segments_.begin);
}

Status Pipeline::ExchangeWithPrevious(const Job& job, const Move& move, Communicator& pipeline) {
  StageTransport::Payload incoming;
  if (move.received != Move::kNone) {
    HS_RETURN_IF_ERROR(Begin(job, move.received));
    InFlight& flight = InFlightOf(move.received);
    flight.input =
        transport_->Expect(flight.runner.tape(), flight.runner.staged(), segments_.begin, incoming);
  }
  transport_->Exchange(pipeline, stage_ - 1, std::exchange(outgoing_, {}), incoming);
  return OkStatus();
}

void Pipeline::ExchangeWithNext(const Move& move, Communicator& pipeline) {
  if (move.received == Move::kNone)
    return transport_->Exchange(pipeline, stage_ + 1, std::exchange(outgoing_, {}), {});
  InFlight& flight = InFlightOf(move.received);
  const StageTransport::Payload incoming =
      transport_->ExpectGradients(flight.runner.tape(), flight.output, segments_.end);
  transport_->Exchange(pipeline, stage_ + 1, std::exchange(outgoing_, {}), incoming);
  transport_->AddGradients(flight.runner.tape(), flight.output, segments_.end, incoming);
}

Status Pipeline::Run(const Job& job, Communicator& pipeline) {
  if (const std::pair wanted(job.micro_batches, job.options.training);
      std::exchange(scheduled_for_, wanted) != wanted)
    moves_ = Schedule(stages_, stage_, job.micro_batches, job.options.training);
  outgoing_.clear();
  for (const Move& move : moves_) {
    if (move.kind == Move::Kind::kForward) HS_RETURN_IF_ERROR(Forward(job, move.own));
    if (move.kind == Move::Kind::kBackward) Backward(job, move.own);
    // The wait for a neighbour is not this stage's own time.
    if (move.kind >= Move::Kind::kExchangeWithPrevious && job.clock != nullptr)
      job.clock->Enter(PhaseClock::kReduce);
    if (move.kind == Move::Kind::kExchangeWithPrevious)
      HS_RETURN_IF_ERROR(ExchangeWithPrevious(job, move, pipeline));
    if (move.kind == Move::Kind::kExchangeWithNext) ExchangeWithNext(move, pipeline);
  }
  return OkStatus();
}

}  // namespace halfstep
