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

Pipeline::Pipeline(Device& device, const Model& model, const ParallelRank& role, Range segments)
    : device_(device), stages_(role.stages), stage_(role.stage), segments_(segments) {
  for (int flight = stage_; flight < stages_; ++flight)
    flights_.emplace_back(device, model, segments);
  if (stages_ > 1) relay_.emplace(device, model);
}

void Pipeline::BeginGauges(Gauges::Watch watch, kernels::Reading* table, int64_t size) {
  for (Flight& flight : flights_) flight.passes.gauges().Begin(watch, table, size);
}

void Pipeline::Release() {
  outgoing_.clear();
  for (Flight& flight : flights_) {
    flight.passes.Release();
    flight.input = flight.output = {};
  }
}

Status Pipeline::Begin(const Job& job, int64_t micro_batch) {
  StageRunner& passes = FlightOf(micro_batch).passes;
  passes.batch().Clear();
  HS_RETURN_IF_ERROR(job.load(micro_batch, passes.batch()));
  passes.Begin(job.options);
  return OkStatus();
}

Status Pipeline::Forward(const Job& job, int64_t micro_batch) {
  const bool is_last = stage_ + 1 == stages_;
  if (stage_ == 0) HS_RETURN_IF_ERROR(Begin(job, micro_batch));
  // The head writes its gradients as it goes.
  if (is_last && job.accumulator != nullptr)
    job.accumulator->BeginMicroBatch(micro_batch + 1 == job.micro_batches);
  if (job.clock != nullptr) job.clock->Enter(PhaseClock::kForward);
  Flight& flight = FlightOf(micro_batch);
  flight.output = flight.passes.Run(flight.input);
  if (!is_last) outgoing_ = relay_->Pack(flight.output, flight.passes.staged(), segments_.end);
  if (is_last && job.sums)
    device_.Run(kernels::ColumnSum{.in = flight.output.scores,
                                   .out = job.sums.Rows({micro_batch, micro_batch + 1})});
  KeepOnlyShapes(flight.input);
  KeepOnlyShapes(flight.output);
  return OkStatus();
}

void Pipeline::Backward(const Job& job, int64_t micro_batch) {
  if (stage_ + 1 < stages_ && job.accumulator != nullptr)
    job.accumulator->BeginMicroBatch(micro_batch + 1 == job.micro_batches);
  if (job.clock != nullptr) job.clock->Enter(PhaseClock::kBackward);
  Flight& flight = FlightOf(micro_batch);
  flight.passes.Backward(job.accumulator);
  if (stage_ > 0)
    outgoing_ = relay_->PackGradients(flight.passes.tape(), flight.input, segments_.begin);
}

Status Pipeline::WithEarlier(const Job& job, const Move& move, Communicator& lane) {
  StageTransport::Cargo incoming;
  if (move.received != Move::kNone) {
    HS_RETURN_IF_ERROR(Begin(job, move.received));
    Flight& flight = FlightOf(move.received);
    flight.input =
        relay_->Expect(flight.passes.tape(), flight.passes.staged(), segments_.begin, incoming);
  }
  relay_->Exchange(lane, stage_ - 1, std::exchange(outgoing_, {}), incoming);
  return OkStatus();
}

void Pipeline::WithLater(const Move& move, Communicator& lane) {
  if (move.received == Move::kNone)
    return relay_->Exchange(lane, stage_ + 1, std::exchange(outgoing_, {}), {});
  Flight& flight = FlightOf(move.received);
  const StageTransport::Cargo incoming =
      relay_->ExpectGradients(flight.passes.tape(), flight.output, segments_.end);
  relay_->Exchange(lane, stage_ + 1, std::exchange(outgoing_, {}), incoming);
  relay_->AddGradients(flight.passes.tape(), flight.output, segments_.end, incoming);
}

Status Pipeline::Run(const Job& job, Communicator& lane) {
  if (const std::pair wanted(job.micro_batches, job.options.training);
      std::exchange(scheduled_for_, wanted) != wanted)
    moves_ = Schedule(stages_, stage_, job.micro_batches, job.options.training);
  outgoing_.clear();
  for (const Move& move : moves_) {
    if (move.kind == Move::Kind::kForward) HS_RETURN_IF_ERROR(Forward(job, move.own));
    if (move.kind == Move::Kind::kBackward) Backward(job, move.own);
    // The wait for a neighbour is not this stage's own time.
    if (move.kind >= Move::Kind::kWithEarlier && job.clock != nullptr)
      job.clock->Enter(PhaseClock::kReduce);
    if (move.kind == Move::Kind::kWithEarlier) HS_RETURN_IF_ERROR(WithEarlier(job, move, lane));
    if (move.kind == Move::Kind::kWithLater) WithLater(move, lane);
  }
  return OkStatus();
}

}  // namespace halfstep
