#include "worker/tools/preview.h"

#include "common/text.h"
#include "worker/engine/workload.h"

namespace halfstep {
namespace {

// Turns the sequences of one sample into text.
class SampleDescriber {
 public:
  SampleDescriber(const Workload& workload, int64_t position, v1::DataSummary& summary)
      : workload_(workload), position_(position), summary_(summary) {}

  void Describe(const HostBatch& batch) {
    constexpr int32_t kNone = -1;
    std::vector<int32_t> targets = batch.targets;  // For each token.
    if (!batch.scored.empty()) targets.assign(batch.tokens.ids.size(), kNone);
    for (size_t i = 0; i < batch.scored.size(); ++i) targets[batch.scored[i]] = batch.targets[i];
    const Objective objective = workload_.model->objective;
    for (size_t sequence = 0; sequence + 1 < batch.tokens.offsets.size(); ++sequence) {
      if (objective == Objective::kTranslation) {
        Begin("source");
        for (int32_t at = batch.source.offsets[sequence]; at < batch.source.offsets[sequence + 1];
             ++at)
          Add(batch.source.ids[at], false);
      }
      Begin(objective == Objective::kTranslation ? "target" : "");
      const int32_t first = batch.tokens.offsets[sequence];
      if (objective == Objective::kNextToken) Add(batch.tokens.ids[first], false);
      for (int32_t at = first; at < batch.tokens.offsets[sequence + 1]; ++at) {
        if (objective == Objective::kMaskedToken)
          summary_.mutable_sequences()->rbegin()->add_inputs(batch.tokens.ids[at]);
        if (targets[at] == kNone) {
          Add(batch.tokens.ids[objective == Objective::kNextToken ? at + 1 : at], false);
        } else {
          Add(targets[at], true,
              objective == Objective::kMaskedToken ? TextOf(batch.tokens.ids[at]) + "→" : "");
        }
      }
    }
  }

 private:
  std::string TextOf(int32_t id) const {
    return workload_.codec ? std::string(workload_.codec->tokenizer.PieceOf(id))
                           : fmt::format(" {}", id);
  }

  void Begin(const char* part) {
    v1::SampleSequence& sequence = *summary_.add_sequences();
    sequence.set_sample(position_);
    sequence.set_part(part);
  }

  void Add(int32_t id, bool predicted, const std::string& shown_as = "") {
    auto& runs = *summary_.mutable_sequences()->rbegin()->mutable_runs();
    if (runs.empty() || runs.rbegin()->predicted() != predicted)
      runs.Add()->set_predicted(predicted);
    runs.rbegin()->add_ids(id);
    *runs.rbegin()->mutable_text() += shown_as + TextOf(id);
  }

  const Workload& workload_;
  const int64_t position_;
  v1::DataSummary& summary_;
};

}  // namespace

Status Preview(const worker::v1::ProbeTask& task, v1::ProbeResult& result) {
  constexpr size_t kMaxBytes = 3 << 20;
  const v1::JobSpec& spec = *result.mutable_spec() = task.probe().spec();
  HS_ASSIGN_OR_RETURN(const Workload workload, Workload::Open(spec, {Sandbox::Of(task)}));
  result.mutable_spec()->mutable_data()->set_sequence_length(workload.sequence_length);
  v1::DataSummary& summary = *result.mutable_data();
  summary.set_task(TaskOf(workload.model->objective));
  summary.set_samples(workload.train->size());
  summary.set_cut(workload.tally.cut);
  summary.set_left_out(workload.tally.empty + workload.tally.too_long);
  for (const std::string& note : workload.notes) summary.add_notes(Printable(note));
  const SampleStream stream(spec.seed(), workload.train->size());
  const int64_t count = std::min<int64_t>(task.probe().preview().samples(), summary.samples());
  for (int64_t position = 0; position < count; ++position) {
    HostBatch batch;
    HS_RETURN_IF_ERROR(
        workload.train->Append(stream.SampleAt(position), stream.KeyAt(position), batch));
    SampleDescriber(workload, position, summary).Describe(batch);
  }
  for (v1::SampleSequence& sequence : *summary.mutable_sequences()) {
    for (v1::TokenRun& run : *sequence.mutable_runs()) run.set_text(RepairUtf8(run.text()));
  }
  return result.ByteSizeLong() < kMaxBytes
             ? OkStatus()
             : Invalid("the samples come to over 3 MiB; ask for fewer");
}

}  // namespace halfstep
