#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace halfstep {

// Plots the loss scale over a job's attempts in text, on a log-2 axis, in constant memory.
class ScalePlot {
 public:
  // Adds an attempt at `scale`, and whether its update was `applied`. A `scale` of 0 leaves a gap.
  void Add(double scale, bool applied);
  // Returns the plot, or an empty string if no attempt had a scale.
  std::string Draw() const;

 private:
  // A run of attempts.
  struct Column {
    double low = std::numeric_limits<double>::infinity();
    double high = -std::numeric_limits<double>::infinity();
    bool faulty = false;

    void Merge(const Column& other);
  };

  std::vector<Column> columns_;
  int64_t attempts_per_column_ = 1;
  int64_t attempts_ = 0;
};

}  // namespace halfstep
