// A run from its source to its destination, with no dense rotation between.
#pragma once

#include "ops/attention/head.cuh"
#include "ops/attention/writer.cuh"

namespace seamops::attention {

// Takes `count` staged heads through `transform` to the writer. Every lane takes every step, for
// the shuffles' sake; the writer drops what is not there.
template <class T, int kLanes, int kCount, class Transform>
SEAMOPS_DEVICE void write_staged(const Part& part, int count, const Stage<T, kCount>& stage,
                                 HeadWriter<T, kLanes, 2, kCount>& writer, Transform transform) {
  if (part.is_copy()) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      writer.write_bits(
          {gpu::load<T, kCount>(stage.at(i, 0)), gpu::load<T, kCount>(stage.at(i, 1))});
    }
    return;
  }
  with_scaling(part.scaling, [&](auto scaling) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      Head<kCount> head = stage.read(i);
      transform(head);
      writer.template write<scaling>(head.x, head.factor);
    }
  });
}

}  // namespace seamops::attention
