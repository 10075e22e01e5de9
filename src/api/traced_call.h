// One call on its way into a trace. Nothing here throws, or changes the call's result.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/signature.h"
#include "core/trace/file.h"

namespace seamops::api {

class TracedCall {
 public:
  TracedCall(const Signature& signature, const void* given, void* stream) noexcept;

  bool saves_data() const { return file_ && file_->saves_data(); }

  // Only for arguments that passed the operator's checks, since it reads their memory.
  void save_inputs() noexcept;

  // Writes the line, and returns `status`.
  seamops_status finish(seamops_status status) noexcept;

 private:
  template <class Body>
  void attempt(Body body) noexcept;

  void save_tensors(bool after_call);

  const Signature& signature_;
  void* stream_;
  std::shared_ptr<trace::File> file_;
  int64_t start_microseconds_ = 0;
  std::vector<uint64_t> args_;  // empty if the struct itself was refused
  trace::Safetensors tensors_;
};

}  // namespace seamops::api
