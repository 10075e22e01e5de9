// A call to the C API, read from bytes. Any bytes make one, so a fuzzer can mutate them, and
// encoding.py writes the kit's cases as such bytes.
//
//   call     the operator's name as text, sizes as a list, then each field in its struct's order
//   number   an int16, or the least int16 and then an int64
//   list     a count, and that many numbers; text is a count and that many bytes
//   tensor   dtype (0 if absent), rank, then for each axis from the last an index into the sizes
//   and
//            the stride less the dense one; then which block of memory it is in, and the offset
//   blocks   after the fields, a text for each, repeated until it fills the block
//
// Shapes share the sizes so that one mutation can change a size in every tensor that has it.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "core/signature.h"

namespace seamops::encoded {

using Bytes = std::vector<uint8_t>;

// Exactly as long as its tensors reach, so that a sanitizer sees the first byte past them.
struct Block {
  int64_t begin = INT64_MAX;
  int64_t end = INT64_MIN;
  bool is_written = false;
  Bytes bytes;
};

struct Operator;
class Reader;

class Call {
 public:
  // If a tensor spans more than `limit` bytes, or would as dense fp32, the call gets no memory and
  // claims to be on a GPU. A build with no GPU back end then checks its arguments, and goes no
  // further.
  Call(std::span<const uint8_t> bytes, int64_t limit);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  bool is_known() const { return operator_ != nullptr; }
  seamops_status run();
  const std::map<int64_t, Block>& blocks() const { return blocks_; }

 private:
  struct Placed {
    seamops_tensor tensor;
    int64_t block;
    int64_t offset;
  };

  void read_field(Reader& reader, const Field& field);
  const seamops_tensor* read_tensor(Reader& reader, bool is_written);
  void claim_memory(const Placed& placed, bool is_written);
  void allocate(Reader& reader);

  int64_t limit_;
  bool is_too_large_ = false;
  const Operator* operator_ = nullptr;
  Bytes args_;
  std::vector<int64_t> sizes_;
  std::deque<std::vector<int64_t>> lists_;
  std::deque<Placed> tensors_;
  std::map<int64_t, Block> blocks_;
};

}  // namespace seamops::encoded
