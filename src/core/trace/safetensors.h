// Collects tensors as the bytes of a safetensors file.
#pragma once

#include <string>
#include <string_view>

#include "core/tensor.h"
#include "core/trace/json.h"

namespace seamops::trace {

class Safetensors {
 public:
  // `extent` is in host memory, and holds the tensor's bytes from its lowest address to its
  // highest. A dtype that not every reader knows is stored as bytes, along a last axis of its size.
  void add(std::string_view key, const Tensor& tensor, const char* extent);

  bool empty() const { return is_empty_; }
  std::string header() const;
  const std::string& data() const { return data_; }

 private:
  json::Object entries_;
  std::string data_;
  bool is_empty_ = true;
};

}  // namespace seamops::trace
