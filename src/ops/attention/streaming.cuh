// A run from its source to its destination, with no dense rotation between.
#pragma once

#include "ops/attention/head.cuh"
#include "ops/attention/writer.cuh"

namespace seamops::attention {

// Takes the staged heads through `transform`, which returns a factor for each, to the writer. Every
// lane takes every step, for the shuffles' sake; the writer drops what is not there.
template <class T, int kLanes, int kCount, class Transform>
SEAMOPS_DEVICE void write_run(const Part& part, const Run& run, const Stage<T, kCount>& stage,
                              HeadWriter<T, kLanes, 2, kCount>& writer, Transform transform) {
  gpu::await_copies();
  if (part.is_copy()) {
#pragma unroll 1
    for (int i = 0; i < run.length; ++i) {
      writer.write_bits(
          {gpu::load<T, kCount>(stage.at(i, 0)), gpu::load<T, kCount>(stage.at(i, 1))});
    }
    return;
  }
  with_scaling(part.scaling, [&](auto scaling) {
#pragma unroll 1
    for (int i = 0; i < run.length; ++i) {
      Floats<kCount> x[2];
      stage.read(i, x);
      const float factor = transform(x);
      writer.template write<scaling>(x, factor);
    }
  });
}

}  // namespace seamops::attention
