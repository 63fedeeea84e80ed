#include "worker/tools/evaluate.h"

#include <cmath>

#include "worker/engine/generate/translation_score.h"
#include "worker/tools/trial.h"

namespace halfstep {

Status EvaluateModel(Device& device, const worker::v1::ProbeTask& task, v1::ProbeResult& result) {
  v1::JobSpec spec = task.probe().spec();
  // This optimizer has no moments to make room for.
  spec.mutable_optimizer()->set_kind("sgd");
  spec.mutable_optimizer()->set_momentum(0);
  spec.mutable_optimizer()->clear_groups();
  HS_ASSIGN_OR_RETURN(const Trial trial,
                      Trial::Start(device, spec, Sandbox::Of(task), task.probe().checkpoint()));
  const Workload& workload = trial.workload();
  worker::v1::EvaluateTask request;
  request.set_recipe(spec.precision().recipe());
  request.set_micro_size(trial.spec().batch().micro_size());
  SoloCommunicator alone;
  worker::v1::Scores scores;
  HS_RETURN_IF_ERROR(
      workload.trainer->Evaluate(request, *workload.valid, ProcessGroups(alone), scores));
  if (workload.beams) {
    Decoder decoder(device, *workload.model, *FindRecipe(request.recipe()));
    HS_RETURN_IF_ERROR(ScoreTranslations(device, decoder, *workload.beams, *workload.codec,
                                         *workload.valid_examples, alone, scores)
                           .status());
  }

  *result.mutable_spec() = task.probe().spec();
  v1::ValidationEvent& out = *result.mutable_evaluation();
  out.set_loss(scores.loss_sum() / scores.weight());
  out.set_perplexity(std::exp(out.loss()));
  out.set_tokens(std::llround(scores.weight()));
  for (const worker::v1::NamedSum& sum : scores.sums()) {
    if (sum.name() == "accuracy") out.set_accuracy(sum.value() / scores.weight());
    if (sum.name() == "bleu") out.set_bleu(sum.value());
    if (sum.name() == "subword_bleu") out.set_subword_bleu(sum.value());
  }
  return OkStatus();
}

}  // namespace halfstep
