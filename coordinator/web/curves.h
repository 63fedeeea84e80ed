#pragma once

#include <array>
#include <cmath>
#include <map>
#include <string>

#include "common/arithmetic.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep::coordinator {

// A job's figures by step, in a bounded amount of memory. Steps share a bucket once there are many,
// and a bucket keeps its extremes, so that a spike of one step shows among a million.
class Curves {
 public:
  // Events must come in the history's order. A rollback erases the figures of the steps it undoes.
  void Add(const v1::Event& event);

  // Returns the `steps` as JSON, in at most 600 points:
  //
  //   {"width": STEPS TO A POINT, "points": [{"step": N, "loss": [LOW, MEAN, HIGH], ...,
  //    "marks": {"spike": COUNT, ...}}]}
  //
  // A point leaves out what it has none of.
  std::string AsJson(Range steps) const;

 private:
  enum Series : uint8_t { kLoss, kValidation, kScale, kNorm, kRate, kThroughput, kSeriesCount };
  enum Mark : uint8_t { kOverflow, kSpike, kLostWorker, kCheckpoint, kRollback, kMarkCount };

  struct Extent {
    double low = HUGE_VAL;
    double high = -HUGE_VAL;
    double sum = 0;
    int64_t count = 0;

    void Add(double value);
    void Merge(const Extent& other);
  };
  struct Bucket {
    int64_t last_step = 0;
    std::array<Extent, kSeriesCount> series;
    std::array<int64_t, kMarkCount> marks{};

    void Merge(const Bucket& other);
    std::string AsJson() const;
  };

  Bucket& At(int64_t step);
  void AddAttempt(const v1::AttemptEvent& attempt);

  int shift_ = 0;  // A bucket has 2 to this power steps.
  int64_t step_ = 0;
  std::map<int64_t, Bucket> buckets_;
};

}  // namespace halfstep::coordinator
