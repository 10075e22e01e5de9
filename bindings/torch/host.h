// What PyTorch supplies to a call: a stream, a workspace, a fault record, and exceptions.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <memory>

#include "seamops/core.h"

namespace seamops::binding {

struct TensorDeleter {
  void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
};
using OwnedTensor = std::unique_ptr<AtenTensorOpaque, TensorDeleter>;

// Python sees a RuntimeError with the library's message.
void raise_unless_ok(seamops_status status);

void* current_stream(seamops_device device);

// The process's one record for this GPU, made at first use. Graphs hold its address, so it stays.
seamops_fault_record* fault_record(seamops_device device);

// From PyTorch's allocator, which keeps it until the stream has passed the call.
class Workspace {
 public:
  Workspace(seamops_device device, size_t bytes);

  void* data() const { return data_; }

 private:
  OwnedTensor owner_;
  void* data_ = nullptr;
};

}  // namespace seamops::binding
