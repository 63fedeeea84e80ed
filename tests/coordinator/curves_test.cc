#include "coordinator/web/curves.h"

#include <gtest/gtest.h>

#include "common/spec/json.h"

namespace halfstep::coordinator {
namespace {

v1::Event AppliedAttempt(int64_t step, double loss) {
  v1::Event event;
  event.mutable_attempt()->set_step(step);
  event.mutable_attempt()->set_verdict(v1::VERDICT_APPLY);
  event.mutable_attempt()->set_loss(loss);
  return event;
}

TEST(Curves, OneOddStepAmongAMillionStaysInSight) {
  Curves curves;
  for (int64_t step = 1; step <= 1'000'000; ++step)
    curves.Add(AppliedAttempt(step, step == 654'321 ? 9 : 2));
  for (const Range steps : {Range{0, 2'000'000}, Range{650'000, 660'000}}) {
    const Json drawn = Json::parse(curves.AsJson(steps));
    EXPECT_LE(drawn["points"].size(), 600);
    std::vector<double> high;
    for (const Json& point : drawn["points"]) {
      if (point["loss"][2] == 9) high.push_back(point["step"]);
    }
    ASSERT_EQ(high.size(), 1);
    EXPECT_NEAR(high[0], 654'321, drawn["width"].get<double>());
  }
}

TEST(Curves, ARollbackErasesWhatItUndoesAndWhatIsNotFiniteIsLeftOut) {
  Curves curves;
  for (int64_t step = 1; step <= 4; ++step) curves.Add(AppliedAttempt(step, 7));
  v1::Event rollback;
  rollback.mutable_rollback()->set_step(1);
  curves.Add(rollback);
  curves.Add(AppliedAttempt(2, 3));
  curves.Add(AppliedAttempt(3, NAN));
  const Json points = Json::parse(curves.AsJson({0, 10}))["points"];
  ASSERT_EQ(points.size(), 3);
  EXPECT_EQ(points[0]["marks"]["rollback"], 1);
  EXPECT_EQ(points[1]["loss"], Json({3, 3, 3}));
  EXPECT_FALSE(points[2].contains("loss"));
}

}  // namespace
}  // namespace halfstep::coordinator
