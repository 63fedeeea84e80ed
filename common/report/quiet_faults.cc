#include "common/report/quiet_faults.h"

#include <fmt/format.h>

#include "common/spec/fault_text.h"
#include "common/text.h"

namespace halfstep {

void QuietFaults::Add(const v1::Event& event) {
  if (event.has_spike()) {
    if (!std::exchange(is_open_, true)) {
      ++episodes_;
      first_spike_ = event.spike();
      episode_spikes_ = 0;
      outcome_.reset();
      rolled_back_ = false;
    }
    ++spikes_;
    ++episode_spikes_;
  }
  if (event.has_spike_outcome()) {
    outcome_ = event.spike_outcome();
    is_open_ = !outcome_->recovered();
  }
  if (event.has_rollback() && is_open_ && first_spike_ &&
      event.rollback().step() < first_spike_->step()) {
    is_open_ = false;
    rolled_back_ = true;
  }
  if (event.has_miscalculation()) {
    ++miscalculations_;
    last_miscalculation_ = event.miscalculation();
  }
  if (event.has_frozen_worker()) {
    ++freezes_;
    last_freeze_ = event.frozen_worker();
  }
  if (event.has_lost_shard()) {
    ++lost_shards_;
    last_lost_shard_ = event.lost_shard();
  }
  if (const v1::StragglerEvent& straggler = event.straggler(); event.has_straggler()) {
    if (straggler.action() == "reported" || straggler.action() == "relieved")
      stragglers_[straggler.worker()] = straggler;
    straggler_fates_[straggler.worker()] = straggler.action();
  }
}

std::string QuietFaults::Diagnosis() const {
  constexpr int64_t kFewSpikes = 3;
  if (!outcome_) return "undecided";
  if (!outcome_->recovered()) return "diverging";
  return episode_spikes_ <= kFewSpikes && outcome_->step() - outcome_->first_step() <= 20
             ? "bad batch"
             : "unstable";
}

void QuietFaults::Describe(std::vector<std::string>& lines) const {
  if (first_spike_) {
    lines.push_back(
        fmt::format("{}{}:", Count(spikes_, "spike"),
                    episodes_ > 1 ? fmt::format(" in {} episodes; the last", episodes_) : ""));
    lines.push_back(
        fmt::format("  at step {}: {}", first_spike_->step(), SpikeText(*first_spike_)));
    lines.push_back("    in " + SamplesText(first_spike_->batch(), 4));
    if (outcome_) {
      lines.push_back(fmt::format(
          "  at step {}: {}{}", outcome_->step(), SpikeOutcomeText(*outcome_),
          rolled_back_                 ? "; it was rolled back"
          : Diagnosis() == "bad batch" ? ", so the batch was the cause and the model is unharmed"
                                       : ""));
    } else if (!rolled_back_) {
      lines.emplace_back("  it is too early to say whether the loss recovers");
    }
  }
  if (miscalculations_ > 0)
    lines.push_back(fmt::format("Wrong arithmetic, {}; the last at step {}: {}.",
                                Count(miscalculations_, "time"), last_miscalculation_.step(),
                                MiscalculationText(last_miscalculation_)));
  if (freezes_ > 0)
    lines.push_back(fmt::format("A worker froze {}; the last at step {}: {}.",
                                Count(freezes_, "time"), last_freeze_.step(),
                                FrozenWorkerText(last_freeze_)));
  if (lost_shards_ > 0)
    lines.push_back(fmt::format("A shard's worker was lost {}; the last at step {}: {}.",
                                Count(lost_shards_, "time"), last_lost_shard_.step(),
                                LostShardText(last_lost_shard_)));
  for (const auto& [name, named] : stragglers_) {
    const std::string& fate = straggler_fates_.at(name);
    lines.push_back(fmt::format("Straggler at step {}: {}{}.", named.step(), StragglerText(named),
                                fate == "replaced"    ? "; a free worker took its place"
                                : fate == "recovered" ? "; it has recovered since"
                                                      : ""));
  }
}

void QuietFaults::Advise(std::vector<std::string>& advice) const {
  if (outcome_ && Diagnosis() == "diverging" && !rolled_back_) {
    advice.push_back(
        fmt::format("unless the data changes at step {}, resume with --from-step {} and a lower "
                    "optimizer.lr; or with "
                    "spikes.action=skip, if that batch is bad",
                    outcome_->first_step(), outcome_->checkpoint()));
  } else if (Diagnosis() == "unstable") {
    advice.emplace_back(
        "the loss was slow to recover from a spike; lower optimizer.lr or optimizer.clip_norm, or "
        "raise schedule.warmup_steps");
  } else if (Diagnosis() == "bad batch" && first_spike_ && first_spike_->action() != "skip") {
    advice.emplace_back("look at the samples of the spike; spikes.action=skip drops such batches");
  }
  if (miscalculations_ > 0 && last_miscalculation_.action() != "left_out") {
    advice.push_back(
        fmt::format("test the device of {}; `halfstep workers --{} NAME` {}",
                    fmt::join(last_miscalculation_.workers(), " and of "),
                    last_miscalculation_.action() == "cordoned" ? "uncordon" : "cordon",
                    last_miscalculation_.action() == "cordoned" ? "lets a worker back in"
                                                                : "keeps a worker out"));
  }
  if (lost_shards_ > 0 && last_lost_shard_.copies_left() == 0)
    advice.emplace_back(
        "keep more copies of each shard, with workers.shard_copies, or checkpoint more often");
  for (const auto& [name, fate] : straggler_fates_) {
    if (fate == "reported")
      advice.push_back(
          fmt::format("start a spare worker to take the place of {0}, or keep it out with "
                      "`halfstep workers --cordon {0}`",
                      ShellWord(name)));
  }
}

void QuietFaults::AddTo(Json& json) const {
  json.update({{"spikes", spikes_},
               {"miscalculations", miscalculations_},
               {"stragglers", Json::array()},
               {"frozen_workers", freezes_},
               {"lost_shards", lost_shards_}});
  if (first_spike_)
    json["last_spike"] = {{"spike", ToJson(*first_spike_)}, {"diagnosis", Diagnosis()}};
  if (miscalculations_ > 0) json["last_miscalculation"] = ToJson(last_miscalculation_);
  for (const auto& [name, named] : stragglers_) {
    json["stragglers"].push_back(ToJson(named));
    json["stragglers"].back()["action"] = straggler_fates_.at(name);
  }
}

}  // namespace halfstep
