// Sorts ids and numbers the distinct ones: the first step of embedding_grad and of
// embedding_bucket.
#pragma once

#include <cstdint>

#include "core/workspace.h"
#include "ops/engram/ids.h"
#include "seamops/runtime/stream.h"

namespace seamops::engram {

// For each id in ascending order, equal ones as they came and padding last.
struct SortedIds {
  const int32_t* positions;  // where it came
  const int32_t* ranks;      // how many distinct ids are smaller, or -1 for padding
};

class IdSorter {
 public:
  IdSorter(WorkspaceCutter& workspace, int64_t count, int64_t rows, seamops_device device);

  // Each also writes the distinct ids and then -1 to `distinct`, and their number to `count`, as
  // int64. A sink with no cell makes a bad id plain padding.
  SortedIds sort_on_cpu(const Ids& ids, const View<1>& distinct, int64_t* count) const;
  SortedIds sort_on_gpu(const Ids& ids, const View<1>& distinct, int64_t* count,
                        const runtime::Stream& stream, FaultSink faults) const;

  static constexpr int kMostTiles = 1024;

 private:
  template <class Key>
  SortedIds sort_keys_on_gpu(const Ids& ids, const View<1>& distinct, int64_t* count,
                             const runtime::Stream& stream, FaultSink faults) const;

  int bits_;  // that tell the ids apart, and from padding, whose key is the number of rows
  bool wide_keys_;
  char* keys_[2];
  int32_t* positions_[2];
  int32_t* tile_counts_ = nullptr;
  char* scratch_ = nullptr;
  size_t scratch_bytes_ = 0;
};

}  // namespace seamops::engram
