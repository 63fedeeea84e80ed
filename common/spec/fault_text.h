// Faults in words.
#pragma once

#include <string>

#include "halfstep/v1/history.pb.h"

namespace halfstep {

// "65536", "2^24"
std::string ScaleText(double scale);

// "the output of transformer.h.1.mlp.c_fc overflowed on rank 1 (worker-1)"
std::string FaultText(const v1::AttemptEvent& attempt);

// "samples 48 to 59 of the stream, among them train.txt at byte 640, 1280", with up to `most`
// places.
std::string SamplesText(const v1::Samples& samples, int most);

// "the replica of worker-1 (rank 1) is corrupt"
std::string DivergenceText(const v1::DivergenceEvent& divergence);

}  // namespace halfstep
