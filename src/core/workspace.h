// Cuts a workspace into arrays. With no memory it only measures, so one constructor serves both.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/inline.h"

namespace seamops {

class WorkspaceCutter {
 public:
  explicit WorkspaceCutter(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    const size_t start = bytes_;
    bytes_ += round_up<size_t>(count * sizeof(T), 16);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + start);
  }

  size_t bytes() const { return bytes_; }

 private:
  char* memory_;
  size_t bytes_ = 0;
};

}  // namespace seamops
