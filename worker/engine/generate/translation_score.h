#pragma once

#include "halfstep/worker/v1/messages.pb.h"
#include "worker/collectives/communicator.h"
#include "worker/data/examples.h"
#include "worker/engine/generate/answers.h"

namespace halfstep {

// Translates this rank's share of `pairs`, and on rank 0 adds the BLEU of all to `scores`. Every
// rank calls it, and gets all of the translations, a line for each pair. The batches do not depend
// on the ranks.
StatusOr<std::string> ScoreTranslations(Device& device, Decoder& decoder,
                                        const BeamOptions& options, const text::Codec& codec,
                                        const Examples& pairs, Communicator& communicator,
                                        worker::v1::Scores& scores);

}  // namespace halfstep
