// embedding_bucket. Owners hold consecutive rows, so sorting the ids has already grouped them: what
// is left is to find where each owner's begin. CPU and GPU kernels share these steps.
#pragma once

#include <cstdint>

#include "ops/engram/distinct.h"

namespace seamops::engram {

inline constexpr int32_t kTooManyForOwner = kIdPastTable + 1;

struct BucketPlan {
  Ids ids;
  int64_t owners = 0;
  int64_t slots = 0;
  bool is_packed = true;
  bool is_lenient = false;
  int64_t capacity = INT64_MAX;  // for each owner
  WideDivisor shard_rows;
  WideDivisor slots_each;
  View<1> requests;
  View<1> counts;
  FlatRows places;
  View<1> sources;
};

// What the steps hand each other, in the workspace.
struct Buckets {
  View<1> distinct;
  int64_t* count;   // of those
  int64_t* starts;  // [owners + 1]: each owner's first among them
  int64_t* kept;    // [owners]: the requests to earlier owners

  Buckets(WorkspaceCutter& workspace, int64_t ids, int64_t owners)
      : distinct{workspace.take<char>(ids * 8), {8}, DType::int64},
        count(workspace.take<int64_t>(1)),
        starts(workspace.take<int64_t>(owners + 1)),
        kept(workspace.take<int64_t>(owners)) {}

  SEAMOPS_INLINE int64_t find_start(const BucketPlan& plan, int64_t owner) const {
    const int64_t before = owner * plan.shard_rows.value() - 1;
    if (*count == 0 || distinct.index_at(0) > before) return 0;
    return last_at_or_before(distinct, int64_t{0}, *count, before) + 1;
  }

  SEAMOPS_INLINE int64_t requests_to(const BucketPlan& plan, int64_t owner) const {
    return lesser(starts[owner + 1] - starts[owner], plan.capacity);
  }

  // For the i-th id in order. One that its owner has no room for is a fault.
  SEAMOPS_INLINE Fault place(const BucketPlan& plan, const SortedIds& sorted, int64_t i,
                             bool writes) const {
    const int32_t position = sorted.positions[i];
    int64_t slot = sorted.ranks[i];
    Fault fault;
    if (slot >= 0 && !plan.is_packed) {
      const int64_t id = distinct.index_at(slot);
      const int64_t owner = plan.shard_rows.divide(id).quotient;
      const int64_t turn = slot - starts[owner];
      slot = turn < plan.capacity ? owner * plan.capacity + turn : -1;
      if (slot < 0 && !plan.is_lenient) fault = {kTooManyForOwner, position, id, plan.capacity};
    }
    if (writes) element_at<int64_t>(plan.places[position].data) = slot;
    return fault;
  }

  SEAMOPS_INLINE void fill_slot(const BucketPlan& plan, int64_t slot) const {
    int64_t rank = slot < *count ? slot : -1;
    int64_t source = rank;
    if (!plan.is_packed) {
      const auto [owner, turn] = plan.slots_each.divide(slot);
      const bool is_used = turn < requests_to(plan, owner);
      rank = is_used ? starts[owner] + turn : -1;
      source = is_used ? kept[owner] + turn : -1;
    }
    plan.requests.set_index(
        rank >= 0 ? plan.shard_rows.divide(distinct.index_at(rank)).remainder : -1, slot);
    if (plan.sources) plan.sources.set_index(source, slot);
  }
};

// bucket.cu
void launch_bucket(const BucketPlan& plan, const SortedIds& sorted, const Buckets& buckets,
                   const runtime::Stream& stream, FaultSink faults);

}  // namespace seamops::engram
