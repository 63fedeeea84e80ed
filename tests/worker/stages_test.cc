#include "worker/engine/parameters/stages.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "tests/support/status.h"
#include "worker/engine/models/architectures.h"

namespace halfstep::testing {
namespace {

// Runs every stage's moves where an exchange ends only if the neighbour is at the matching one,
// which is the least that NCCL and Gloo promise.
class Rehearsal {
 public:
  Rehearsal(int stages, int64_t micro_batches, bool training)
      : training_(training), stages_(stages) {
    for (int stage = 0; stage < stages; ++stage)
      stages_[stage].moves = Schedule(stages, stage, micro_batches, training);
    stages_.front().inputs = stages_.back().gradients = micro_batches;
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t stage = 0; stage < stages_.size(); ++stage) moved |= Advance(stage);
    }
    for (const Stage& stage : stages_) {
      EXPECT_EQ(stage.next, stage.moves.size()) << "deadlock";
      EXPECT_EQ(stage.forwards, micro_batches);
      EXPECT_EQ(stage.backwards, training ? micro_batches : 0);
    }
  }

 private:
  struct Stage {
    std::vector<Move> moves;
    size_t next = 0;
    int64_t inputs = 0;
    int64_t forwards = 0;
    int64_t gradients = 0;
    int64_t backwards = 0;

    const Move* At(Move::Kind kind) const {
      return next < moves.size() && moves[next].kind == kind ? &moves[next] : nullptr;
    }
  };

  static void Pass(const Move& sender, const Move& receiver, int64_t made, int64_t& received) {
    EXPECT_EQ(sender.own, receiver.received);
    if (sender.own == Move::kNone) return;
    EXPECT_EQ(sender.own, made - 1) << "only the last pass's result is kept";
    EXPECT_EQ(sender.own, received++);
  }

  bool Advance(size_t index) {
    Stage& stage = stages_[index];
    if (const Move* forward = stage.At(Move::Kind::kForward)) {
      EXPECT_EQ(forward->own, stage.forwards++);
      EXPECT_LT(forward->own, stage.inputs);
      EXPECT_TRUE(!training_ ||
                  std::cmp_less_equal(stage.forwards - stage.backwards, stages_.size() - index));
    } else if (const Move* backward = stage.At(Move::Kind::kBackward)) {
      EXPECT_EQ(backward->own, stage.backwards++);
      EXPECT_LT(backward->own, std::min(stage.forwards, stage.gradients));
    } else {
      const Move* own = stage.At(Move::Kind::kExchangeWithNext);
      if (own == nullptr) return false;
      Stage& later = stages_.at(index + 1);
      const Move* theirs = later.At(Move::Kind::kExchangeWithPrevious);
      if (theirs == nullptr) return false;
      Pass(*own, *theirs, stage.forwards, later.inputs);
      Pass(*theirs, *own, later.backwards, stage.gradients);
      ++later.next;
    }
    ++stage.next;
    return true;
  }

  const bool training_;
  std::vector<Stage> stages_;
};

TEST(Schedule, NeverDeadlocksAndBoundsWhatIsInFlight) {
  for (int stages = 1; stages <= 9; ++stages) {
    for (int micro_batches = 0; micro_batches <= 20; ++micro_batches) {
      SCOPED_TRACE(fmt::format("{} stages, {} micro-batches", stages, micro_batches));
      for (const bool training : {false, true}) Rehearsal(stages, micro_batches, training);
    }
  }
}

TEST(CutStages, NoOtherCutHasALighterHeaviestStage) {
  for (const int vocabulary : {16, 2000, 20000}) {
    const std::unique_ptr<Model> model = Must(BuildModel(
        {{"model_type", "gpt2"}, {"n_layer", 7}, {"n_embd", 48}, {"vocab_size", vocabulary}}));
    const int64_t count = std::ssize(model->segments());
    const auto heaviest = [&](const std::vector<Range>& runs) {
      int64_t max_work = 0;
      int64_t next = 0;
      for (const Range& run : runs) {
        EXPECT_TRUE(run.begin == next && run.end > next);
        int64_t work = 0;
        for (; next < run.end; ++next) work += model->segments()[next].work;
        max_work = std::max(max_work, work);
      }
      EXPECT_EQ(next, count);
      return max_work;
    };
    for (int cuts = 0; cuts < 1 << (count - 1); ++cuts) {
      std::vector<Range> runs = {{0, 1}};
      for (int64_t segment = 1; segment < count; ++segment) {
        if (((cuts >> (segment - 1)) & 1) != 0) runs.push_back({segment, segment});
        ++runs.back().end;
      }
      const std::vector<Range> chosen = Must(CutStages(*model, static_cast<int>(runs.size())));
      EXPECT_EQ(chosen.size(), runs.size());
      EXPECT_LE(heaviest(chosen), heaviest(runs));
    }
    EXPECT_THAT(CutStages(*model, 10), IsRefusedWith("the model has only 9 segments"));
  }
}

}  // namespace
}  // namespace halfstep::testing
