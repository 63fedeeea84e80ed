#pragma once

#include <cstdint>
#include <utility>

namespace halfstep::coordinator {

// A value that counts the times it is opened for writing. Comparing counts tells that the value is
// unchanged, where comparing the value itself would be slow.
template <typename T>
class Tracked {
 public:
  explicit Tracked(T value) : value_(std::move(value)) {}

  const T* operator->() const { return &value_; }
  // The value, to be changed within the current event.
  T& Edit() {
    ++edits_;
    return value_;
  }
  // How many times Edit has been called.
  int64_t edits() const { return edits_; }

 private:
  T value_;
  int64_t edits_ = 0;
};

}  // namespace halfstep::coordinator
