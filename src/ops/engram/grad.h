// embedding_grad: after the sort, each distinct id's gradients are a *run* to sum. The sorted ids
// are cut into fixed chunks, so a hot id is shared out and yet summed in a fixed order.
#pragma once

#include <cstdint>

#include "cpu/isa.h"
#include "ops/engram/distinct.h"

namespace seamops::engram {

struct GradPlan {
  Ids ids;
  int64_t width = 0;
  float scale = 1;
  FlatRows grad;
  View<2> grad_rows;
  View<1> row_ids;
  int64_t* count = nullptr;
};

// A GPU sums in levels. Each chunk leaves the next level two partial sums at most: the end of a run
// that began earlier, and the start of one that goes on.
struct Partial {
  int32_t rank;  // negative where there is none
  bool opens;    // it includes its run's first term
  bool closes;   // and its last
};

// Sums of parts of runs, which the workspace holds.
struct PartialSums {
  static constexpr int64_t kCpuChunk = 1024;
  static constexpr int64_t kGpuChunk = 32;

  int64_t pitch;   // in floats
  float* sums[2];  // a GPU's levels take turns
  Partial* partials[2];

  static int64_t left_by(int64_t terms) {
    return terms > kGpuChunk ? 2 * ceil_div(terms, kGpuChunk) : 0;
  }

  PartialSums(WorkspaceCutter& workspace, int64_t ids, int64_t width, bool on_cpu)
      : pitch(round_up<int64_t>(width, 4)) {
    const int64_t counts[] = {on_cpu ? ceil_div(ids, kCpuChunk) : left_by(ids),
                              on_cpu ? 0 : left_by(left_by(ids))};
    for (int i = 0; i < 2; ++i) {
      sums[i] = workspace.take<float>(counts[i] * pitch);
      partials[i] = workspace.take<Partial>(counts[i]);
    }
  }
};

// grad_cpu.cpp
template <cpu::Isa isa>
void sum_runs_on_cpu(const GradPlan& plan, const SortedIds& sorted, const PartialSums& partial);

// grad.cu
void launch_sum_runs(const GradPlan& plan, const SortedIds& sorted, const PartialSums& partial,
                     const runtime::Stream& stream);

}  // namespace seamops::engram
