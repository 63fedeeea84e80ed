// The shape and type rules of kernels.h, checked once for all back ends. Users' settings are
// validated long before, so a mismatch here is our bug and ends the process.
#pragma once

#include "kernels/kernels.h"

namespace halfstep::kernels {

void CheckShapes(const Measure& args);
void CheckShapes(const Matmul& args);
void CheckShapes(const ColumnSum& args);
void CheckShapes(const Gather& args);
void CheckShapes(const ScatterAdd& args);
void CheckShapes(const Norm& args);
void CheckShapes(const NormBackward& args);
void CheckShapes(const Activation& args);
void CheckShapes(const ActivationBackward& args);
void CheckShapes(const Rotary& args);
void CheckShapes(const DropoutAdd& args);
void CheckShapes(const Attention& args);
void CheckShapes(const AttentionBackward& args);
void CheckShapes(const CrossEntropy& args);
void CheckShapes(const Axpby& args);
void CheckShapes(const FixedPointAdd& args);
void CheckShapes(const FixedPointRead& args);
void CheckShapes(const Digest& args);
void CheckShapes(const GradientStatistics& args);
void CheckShapes(const OptimizerUpdate& args);

}  // namespace halfstep::kernels
