// The kernel with a dense rotation, for 16-bit heads of 64, 128 or 256. Blocks stay resident with
// the matrix in shared memory, and take turns at the work. A warp's runs go through norm and RoPE
// as in streaming.cu, back into their stage as 16-bit values, and from there all at once through
// the tensor cores, after which each four lanes hold some whole heads to store.
#include "gpu/tensor_core.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/streaming.cuh"

namespace seamops::attention {
namespace {

constexpr int kTile = 16;
constexpr int kRunLength = 8;  // whatever the width, this makes 128 sums a lane

template <int kWidth>
struct Layout {
  static constexpr int kThreads = kWidth == 256 ? 256 : 384;
  static constexpr int kLanes = kWidth / (2 * kChunk);
  static constexpr int kGroups = kThreads / kLanes;
  static constexpr int kQuads = kLanes / 4;  // quad j of a group gets heads j, j + kQuads, ...
  static constexpr int kQuadHeads = kRunLength / kQuads;
  // The padding spreads the eight rows that one load reads over the banks.
  static constexpr int kPitch = 2 * kWidth + 16;
  static constexpr int kGroupPitch = kRunLength * kPitch + kQuads * 16;
  static constexpr int kMatrixBytes = kWidth * kPitch;
  static constexpr int kSharedBytes = kMatrixBytes + kGroups * kGroupPitch;
};

// The tensor cores give a lane two columns of every eight. So within each 32 columns, pairs are
// stored transposed, 4 by 4, and a lane ends up with a chunk of eight consecutive results.
template <class T, int kWidth>
SEAMOPS_DEVICE void stage_matrix(const View<2>& matrix, char* shared) {
  constexpr int kPairs = kWidth / 2;
  with_activation_type(matrix.dtype, [&]<class Given>(Given) {
#pragma unroll 8
    for (int i = static_cast<int>(threadIdx.x); i < kWidth * kPairs;
         i += Layout<kWidth>::kThreads) {
      const int row = i / kPairs;
      const int pair = i % kPairs;
      const int place = pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4;
      element_at<uint32_t>(shared + row * Layout<kWidth>::kPitch + place * 4) =
          gpu::pack_pair<T>(gpu::widen(element_at<Given>(matrix.at(row, 2 * pair))),
                            gpu::widen(element_at<Given>(matrix.at(row, 2 * pair + 1))));
    }
  });
}

// The warp's staged heads times the matrix. A quad gets rows q and q + 8 of each tile, so those are
// taken from its own lane group's run, whose destination it knows.
template <class T, int kWidth, class L = Layout<kWidth>>
SEAMOPS_DEVICE void multiply(const char* matrix, Floats<> (&result)[L::kQuadHeads][kWidth / 32]) {
  constexpr int kTiles = L::kQuadHeads / 2;
  const unsigned row = threadIdx.x % kTile;
  const unsigned quad = threadIdx.x / 32 * 8 + row % 8;
  const unsigned column_bytes = threadIdx.x / kTile % 2 * 16;
  const char* left_rows = matrix + L::kMatrixBytes + quad / L::kQuads * L::kGroupPitch +
                          (quad % L::kQuads + row / 8 * L::kQuads) * L::kPitch + column_bytes;
  const char* right_rows = matrix + row * L::kPitch + column_bytes;
#pragma unroll 1
  for (int k = 0; k < kWidth; k += kTile) {
    gpu::Tile left[kTiles];
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      left[m] = gpu::load_tile<false>(left_rows + 2 * m * L::kQuads * L::kPitch + 2 * k);
    }
#pragma unroll
    for (int n = 0; n < kWidth; n += kTile) {
      const gpu::Tile right = gpu::load_tile<true>(right_rows + k * L::kPitch + 2 * n);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int m = i / 2;
        const int half = i % 2;
        const int element = n % 32 / 4 + 2 * half;
        gpu::multiply_add<T>(left[m], right, half, &result[2 * m][n / 32][element],
                             &result[2 * m + 1][n / 32][element]);
      }
    }
  }
}

// RoPE or gamma can take a head past fp16's range, and a rotation would spread that Inf over all of
// it. So such a head is staged over a scale, which waits in the padding after it.
template <class T>
constexpr bool kStagesScales = std::is_same_v<T, Float16>;

template <int kWidth>
SEAMOPS_DEVICE float& staged_scale(char* heads, int i) {
  return element_at<float>(heads + i * Layout<kWidth>::kPitch + 2 * kWidth);
}

template <int kLanes>
SEAMOPS_DEVICE float scale_to_fit_fp16(const Floats<> (&x)[2], float factor) {
  const float amax = factor * gpu::group_largest_magnitude<kLanes>(gpu::larger_magnitude(
                                  x[0].largest_magnitude(), x[1].largest_magnitude()));
  return amax > 65504 ? fminf(amax * 0x1p-15F, 0x1p113F) : 1;  // finite, so that an Inf stays one
}

// Leaves the run in its stage, after norm and RoPE.
template <class T, int kWidth, int kLanes = Layout<kWidth>::kLanes>
SEAMOPS_DEVICE void transform_run(const Plan& plan, const Run& run, const Token& token,
                                  const Columns<>& columns, const Stage<T>& stage, char* heads) {
  const Part& part = plan.parts[run.part];
  const Gamma gamma(part, columns);
  const HeadTransform transform(plan, part, columns, gamma, Angles(plan, columns, token),
                                gpu::LaneGroup<kLanes>());
  gpu::await_copies();
#pragma unroll 1
  for (int i = 0; i < run.length; ++i) {
    Floats<> x[2];
    stage.read(i, x);
    float factor = transform.apply(x);
    if constexpr (kStagesScales<T>) {
      const float scale = scale_to_fit_fp16<kLanes>(x, factor);
      if (threadIdx.x % kLanes == 0) staged_scale<kWidth>(heads, i) = scale;
      factor *= gpu::reciprocal_of_normal(scale);
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      x[c] *= factor;
      gpu::store(stage.at(i, c), gpu::pack<T>(x[c]));
    }
  }
  vendor::sync_wave();
}

template <class T, int kWidth>
SEAMOPS_DEVICE void rotate_and_write(const Part& part, const Run& run, Place place, char* heads) {
  using L = Layout<kWidth>;
  constexpr int kChunks = kWidth / 32;
  Floats<> rotated[L::kQuadHeads][kChunks] = {};
  multiply<T, kWidth>(gpu::shared_memory(), rotated);

  const int lane = static_cast<int>(threadIdx.x % L::kLanes);
  int columns[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) columns[c] = 32 * c + lane % 4 * kChunk;
  HeadWriter<T, 4, kChunks> writer(part, place, run.head(lane / 4), L::kQuads * run.head_step,
                                   columns, true);
  with_scaling(part.scaling, [&](auto scaling) {
#pragma unroll
    for (int h = 0; h < L::kQuadHeads; ++h) {
      const float scale =
          kStagesScales<T> ? staged_scale<kWidth>(heads, lane / 4 + h * L::kQuads) : 1;
      writer.template write<scaling>(rotated[h], scale);
    }
  });
}

template <class T, int kWidth>
__global__ SEAMOPS_LAUNCH_BOUNDS(Layout<kWidth>::kThreads,
                                 1) void rotating_prologue(const SEAMOPS_GRID_CONSTANT Plan plan,
                                                           const
                                                           SEAMOPS_GRID_CONSTANT Tiling tiling,
                                                           FaultSink faults) {
  using L = Layout<kWidth>;
  const unsigned group = threadIdx.x / L::kLanes;
  char* const heads = gpu::shared_memory() + L::kMatrixBytes + group * L::kGroupPitch;
  gpu::await_predecessor();
  stage_matrix<T, kWidth>(plan.rotation, gpu::shared_memory());
  __syncthreads();

#pragma unroll 1
  for (uint32_t block = blockIdx.x; block < tiling.blocks(); block += gridDim.x) {
    const Run run = tiling.run(block, group, L::kGroups);
    const Part& part = plan.parts[run.part];
    const Columns<> columns(plan, part, threadIdx.x % L::kLanes);
    const Stage<T> stage{{heads + 2 * columns.first[0], heads + 2 * columns.first[1]}, L::kPitch};
    const Token token = plan.tokens.locate(run.token);
    stage.start_loading(part, run, columns);
    const Place place = tiling.place_of(part, run.token, token);
    if (part.gets_rotation) {
      transform_run<T, kWidth>(plan, run, token, columns, stage, heads);
      rotate_and_write<T, kWidth>(part, run, place, heads);
    } else {
      HeadWriter<T, L::kLanes, 2> writer(part, place, run.first_head, run.head_step, columns.first,
                                         columns.active);
      write_run(part, run, stage, writer, [](Floats<>(& /*x*/)[2]) { return 1.0F; });
    }
    vendor::sync_wave();
  }
  record_faults(plan.tokens, faults, gridDim.x - 1 - blockIdx.x, gridDim.x);
}

template <int kWidth>
bool try_launch(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  using L = Layout<kWidth>;
  const runtime::DeviceProperties& device = runtime::properties(stream.device());
  const int64_t resident_groups = int64_t{device.multiprocessors} * L::kGroups;
  const Tiling tiling(plan, L::kGroups, Tiling::run_length(plan, resident_groups, kRunLength));
  if (L::kSharedBytes > device.max_shared_bytes || tiling.blocks() >= Divisor::kLimit) {
    return false;
  }
  const gpu::Grid grid{lesser<int64_t>(tiling.blocks(), device.multiprocessors), L::kThreads,
                       L::kSharedBytes};
  const auto kernel = plan.input_type() == DType::bfloat16 ? rotating_prologue<BFloat16, kWidth>
                                                           : rotating_prologue<Float16, kWidth>;
  gpu::launch(kernel, grid, stream, plan, tiling, faults);
  return true;
}

}  // namespace

bool try_launch_rotating(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  // fp32 heads are owed fp32 arithmetic, which tensor cores lack.
  if (plan.input_type() == DType::float32 || plan.rotation.dtype == DType::float64 ||
      plan.parts[2].width != plan.head_width() ||
      !gpu::has_tensor_cores(runtime::properties(stream.device()))) {
    return false;
  }
  switch (plan.head_width()) {
    case 64: return try_launch<64>(plan, stream, faults);
    case 128: return try_launch<128>(plan, stream, faults);
    case 256: return try_launch<256>(plan, stream, faults);
    default: return false;
  }
}

}  // namespace seamops::attention
