// Faults in words.
#pragma once

#include <string>

#include "halfstep/v1/history.pb.h"

namespace halfstep {

// Formats the loss scale `scale`, as in "65536" or "2^24".
std::string ScaleText(double scale);

// Describes what went wrong in `attempt`, as in "the output of transformer.h.1.mlp.c_fc overflowed
// on rank 1 (worker-1)".
std::string FaultText(const v1::AttemptEvent& attempt);

// Describes `samples` with up to `max_places` places in files, as in "samples 48 to 59 of the
// stream, among them train.txt at byte 640, 1280".
std::string SamplesText(const v1::Samples& samples, int max_places);

// Describes `divergence`, as in "the replica of worker-1 (rank 1) is corrupt".
std::string DivergenceText(const v1::DivergenceEvent& divergence);

// Describes `spike`, as in "loss 9.1 (usually 2.3), gradient norm 88 (usually 0.9), most of it in
// transformer.h.3 (140 times)".
std::string SpikeText(const v1::SpikeEvent& spike);

// Describes a stage's optimizer state, as in "2 shards in 2 copies".
std::string ShardsText(int shards, int copies);

// Each describes its event as a clause, without the step.
std::string SpikeOutcomeText(const v1::SpikeOutcomeEvent& outcome);
std::string MiscalculationText(const v1::MiscalculationEvent& event);
std::string FrozenWorkerText(const v1::FrozenWorkerEvent& event);
std::string LostShardText(const v1::LostShardEvent& event);
std::string StragglerText(const v1::StragglerEvent& event);

}  // namespace halfstep
