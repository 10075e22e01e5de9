// The gradient of embedding_bag's weights. For each id, a few lanes multiply its row of the table
// by its bag's gradient.
#include "gpu/tasks.cuh"
#include "ops/jagged/terms.cuh"

namespace seamops::jagged {
namespace {

constexpr int kLanesForId = 8;
constexpr int kPiecesForLane = 4;  // in flight

// A lane's share of a row of the table times a row of the gradient.
template <class Reader>
SEAMOPS_DEVICE float partial_product(const WeightGradient& plan, int64_t id, int32_t bag) {
  constexpr int kCount = Reader::kCount;
  constexpr int kStep = kLanesForId * kCount;
  float sum = 0;
#pragma unroll 1
  for (int64_t first = gpu::lane() % kLanesForId * kCount; first < plan.width;
       first += kPiecesForLane * kStep) {
    typename Reader::Piece pieces[kPiecesForLane] = {};
#pragma unroll
    for (int i = 0; i < kPiecesForLane; ++i) {
      if (first + i * kStep < plan.width)
        pieces[i] = Reader::load(plan.table.at(id, first + i * kStep), plan.table.dtype);
    }
#pragma unroll
    for (int i = 0; i < kPiecesForLane; ++i) {
      if (first + i * kStep >= plan.width) break;
      const Floats<kCount> values = Reader::values(plan, pieces[i]);
      const Floats<kCount> grads = with_activation_type(plan.grad.dtype, [&]<class G>(G) {
        return gpu::unpack(gpu::load<G, kCount>(plan.grad.at(bag, first + i * kStep)));
      });
#pragma unroll
      for (int c = 0; c < kCount; ++c) sum = fmaf(values[c], grads[c], sum);
    }
  }
  return sum;
}

template <class Reader>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads,
                                 8) void weight_gradient(const
                                                         SEAMOPS_GRID_CONSTANT WeightGradient plan,
                                                         int64_t warps, FaultSink faults) {
  gpu::await_predecessor();
  gpu::with_own_task(warps, [&](int64_t warp) {
    const int64_t thread = warp * gpu::kWarp + gpu::lane();
    check_indices(plan, thread, plan.check_count(), warps * gpu::kWarp, faults);
    const Level& level = plan.level;
    const int64_t i = thread / kLanesForId;
    const int64_t id = plan.is_in_a_bag(i) ? plan.ids.index_at(i) : -1;
    const int32_t bag = last_at_or_before(level.offsets, 0, level.sequences, i);
    const float sum =
        gpu::subwarp_sum<kLanesForId>(plan.is_row(id) ? partial_product<Reader>(plan, id, bag) : 0);
    if (i < level.children && thread % kLanesForId == 0)
      gpu::store_as(plan.out.at(i), plan.out.dtype, Floats<1>{sum});
  });
}

}  // namespace

void launch_weight_gradient(const WeightGradient& plan, const runtime::Stream& stream,
                            FaultSink faults) {
  const int64_t threads = greater(plan.level.children * kLanesForId, plan.check_count());
  const int64_t warps = ceil_div<int64_t>(threads, gpu::kWarp);
  with_float_reader(plan, plan.grad, [&]<class Reader>(Reader) {
    gpu::launch(weight_gradient<Reader>, gpu::grid_for_tasks(warps, stream), stream, plan, warps,
                faults);
  });
}

}  // namespace seamops::jagged
