// Device memory that is allocated and freed in a stream's order, so that neither waits.
#pragma once

#include <cstddef>
#include <memory>

#include "seamops/runtime/stream.h"

namespace seamops::runtime {

class SEAMOPS_API Buffer {
 public:
  Buffer() noexcept;

  // Work given to `stream` from now on may use it. Another stream must first wait for this one.
  explicit Buffer(size_t bytes, const Stream& stream = Stream::current());

  // The memory is reused only when its own stream, and each recorded one, has done all that it has
  // been given by now. Those streams must still exist.
  ~Buffer();

  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;

  // Null if it is empty.
  void* data() const noexcept;
  size_t size() const noexcept;

  // Says that another stream uses it. Several threads may call this at once.
  void record_stream(const Stream& stream);

 private:
  class Allocation;
  std::unique_ptr<Allocation> allocation_;
};

// Freed memory is kept for later buffers. This is how much is held, in use or not.
SEAMOPS_API size_t reserved_bytes(int device = current_device());

// Waits for the device, and gives what no buffer uses back to the driver.
SEAMOPS_API void release_unused_memory(int device = current_device());

}  // namespace seamops::runtime
