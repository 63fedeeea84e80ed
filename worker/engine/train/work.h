#pragma once

#include <absl/types/span.h>

#include <algorithm>

#include "common/spec/protocol.h"
#include "common/text.h"
#include "worker/engine/pipeline/stage_runner.h"

namespace halfstep {

// Cuts `samples` into micro-batches: fixed slices, whichever data-parallel ranks they are dealt to.
struct Slices {
  int64_t samples;
  int64_t micro_size;

  int64_t count() const { return CeilDiv(samples, micro_size); }
  // Returns the slices of `parallel`'s dp_rank. `rotation` shifts the deal by that many ranks.
  // `ends` is as TrainTask.share_ends.
  Range Of(const ParallelRank& parallel, int64_t rotation = 0,
           absl::Span<const int32_t> ends = {}) const {
    const int64_t place = (parallel.dp_rank + rotation) % parallel.dp_size;
    if (ends.empty()) return Share(count(), parallel.dp_size, place);
    return {place > 0 ? ends.at(place - 1) : 0, ends.at(place)};
  }
  // Returns the samples in `slice`, counted from the start of the batch.
  Range Samples(int64_t slice) const {
    return {slice * micro_size, std::min(samples, (slice + 1) * micro_size)};
  }
};

// What one rank does in one attempt.
struct Work {
  const worker::v1::TrainTask& task;
  const Dataset& data;
  const ProcessGroups& groups;
  SampleStream stream;
  Slices slices;
  Range mine;  // Of the slices.
  StageRunner::Options options;

  // Returns the positions in the sample stream that the non-empty range of slices `some` covers.
  Range Positions(Range some) const {
    return {task.first_sample() + slices.Samples(some.begin).begin,
            task.first_sample() + slices.Samples(some.end - 1).end};
  }

  // Returns the number of target tokens in the samples at `positions`.
  int64_t CountTargets(Range positions) const {
    int64_t targets = 0;
    for (int64_t at = positions.begin; at < positions.end; ++at)
      targets += data.CountTargets(stream.SampleAt(at));
    return targets;
  }

  // Returns the number of tokens that the model reads in the samples at `positions`.
  int64_t CountInputs(Range positions) const {
    int64_t inputs = 0;
    for (int64_t at = positions.begin; at < positions.end; ++at)
      inputs += data.CountInputs(stream.SampleAt(at));
    return inputs;
  }

  // Appends the samples of `slice` to `batch`.
  Status Load(int64_t slice, HostBatch& batch) const {
    const Range positions = Positions({slice, slice + 1});
    for (int64_t at = positions.begin; at < positions.end; ++at)
      HS_RETURN_IF_ERROR(data.Append(stream.SampleAt(at), stream.KeyAt(at), batch));
    return OkStatus();
  }

  // Adds the file location of the sample at `position` to `fault`, if it is known and there is
  // room.
  void Involve(int64_t position, worker::v1::Fault& fault) const {
    if (fault.involved_size() == kMaxSamplesInvolved) return;
    if (const std::optional<SampleLocation> location = data.Locate(stream.SampleAt(position))) {
      v1::SampleLocation& out = *fault.add_involved();
      out.set_file(Abridge(Printable(location->file), 300));
      out.set_offset(location->offset_bytes);
      if (location->line > 0) out.set_line(location->line);
    }
  }
  // Calls Involve for each of this rank's samples.
  void InvolveAll(worker::v1::Fault& fault) const {
    const Range positions = Positions(mine);
    for (int64_t at = positions.begin; at < positions.end; ++at) Involve(at, fault);
  }
};

}  // namespace halfstep
