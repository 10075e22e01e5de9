// A run from its source to its destination, with no dense rotation between.
#pragma once

#include "ops/attention/head.cuh"
#include "ops/attention/writer.cuh"

namespace seamops::attention {

template <class T, int kLanes>
SEAMOPS_DEVICE void stream_run(const Plan& plan, const Tiling& tiling, const Run& run,
                               const Columns& columns, const Stage<T>& stage) {
  const Part& part = plan.parts[run.part];
  stage.start_loading(part, run, columns);
  HeadWriter<T, kLanes, 2> writer(part, run.first_head, run.head_step, columns.first,
                                  columns.active);
  const HeadTransform<kLanes> transform(plan, part, columns, run.token);
  writer.aim(tiling.place_of(part, run.token, transform.token()));
  gpu::await_copies();

  // Every lane takes every step, for the shuffles' sake; the writer drops what is not there.
  if (part.is_copy()) {
#pragma unroll 1
    for (int i = 0; i < run.length; ++i) {
      writer.write_bits({gpu::load<T>(stage.at(i, 0)), gpu::load<T>(stage.at(i, 1))});
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < run.length; ++i) {
    Floats<> x[2];
    stage.read(i, x);
    transform.apply(x);
    writer.write(x);
  }
}

}  // namespace seamops::attention
