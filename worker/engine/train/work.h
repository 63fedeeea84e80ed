#pragma once

#include <algorithm>

#include "common/spec/protocol.h"
#include "common/text.h"
#include "worker/engine/pipeline/stage_runner.h"

namespace halfstep {

// Micro-batches are fixed slices of the samples, whichever lanes they are dealt to.
struct Slices {
  int64_t samples;
  int64_t micro_size;

  int64_t count() const { return CeilDiv(samples, micro_size); }
  Range Of(const ParallelRank& role, int64_t rotation = 0) const {
    return Share(count(), role.dp_size, (role.dp_rank + rotation) % role.dp_size);
  }
  Range Samples(int64_t slice) const {
    return {slice * micro_size, std::min(samples, (slice + 1) * micro_size)};
  }
};

// What one rank does in one attempt.
struct Work {
  const worker::v1::TrainTask& task;
  const Dataset& data;
  const ProcessGroups& team;
  SampleStream stream;
  Slices slices;
  Range mine;  // Of the slices.
  StageRunner::Options options;

  // In the stream.
  Range Positions(Range some) const {
    return {task.first_sample() + slices.Samples(some.begin).begin,
            task.first_sample() + slices.Samples(some.end - 1).end};
  }

  int64_t CountTargets(Range positions) const {
    int64_t targets = 0;
    for (int64_t at = positions.begin; at < positions.end; ++at)
      targets += data.CountTargets(stream.SampleAt(at));
    return targets;
  }

  Status Load(int64_t slice, HostBatch& batch) const {
    const Range positions = Positions({slice, slice + 1});
    for (int64_t at = positions.begin; at < positions.end; ++at)
      HS_RETURN_IF_ERROR(data.Append(stream.SampleAt(at), stream.KeyAt(at), batch));
    return OkStatus();
  }

  void Involve(int64_t position, worker::v1::Fault& fault) const {
    if (fault.involved_size() == kMaxSamplesInvolved) return;
    if (const std::optional<SampleLocation> location = data.Locate(stream.SampleAt(position))) {
      v1::SampleLocation& out = *fault.add_involved();
      out.set_file(Abridge(Printable(location->file), 300));
      out.set_offset(location->offset_bytes);
      if (location->line > 0) out.set_line(location->line);
    }
  }
  void InvolveAll(worker::v1::Fault& fault) const {
    const Range positions = Positions(mine);
    for (int64_t at = positions.begin; at < positions.end; ++at) Involve(at, fault);
  }
};

}  // namespace halfstep
