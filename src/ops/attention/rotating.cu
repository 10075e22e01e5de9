// The kernel with a dense rotation, for 16-bit heads of 64, 128 or 256. Blocks stay resident with
// the matrix in shared memory, and take turns at the work. A warp's runs make 16 heads. They go
// through norm and RoPE as in streaming.cu, back into their stage as 16-bit values, and from there
// through the tensor cores, after which each four lanes hold two whole heads to store.
#include "gpu/tensor_core.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/streaming.cuh"

namespace seamops::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 16;

template <int kWidth>
struct Layout {
  static constexpr int kLanes = kWidth / kLaneWidth;
  static constexpr int kGroups = kThreads / kLanes;
  static constexpr int kRunLength = kTile * kLanes / 32;
  static constexpr int kPitch =
      2 * kWidth + 16;  // the padding spreads a tile's rows over the banks
  static constexpr int kMatrixBytes = kWidth * kPitch;
  static constexpr int kSharedBytes = kMatrixBytes + kGroups * kRunLength * kPitch;
  static constexpr int kResidentBlocks = kWidth == 64 ? 3 : kWidth == 128 ? 2 : 1;
};

// The tensor cores give a lane two columns of every eight. So within each 32 columns, pairs are
// stored transposed, 4 by 4, and a lane ends up with a chunk of eight consecutive results.
template <class T, int kWidth>
SEAMOPS_DEVICE void stage_matrix(const View<2>& matrix, char* shared) {
  constexpr int kPairs = kWidth / 2;
  with_activation_type(matrix.dtype, [&]<class Given>(Given) {
#pragma unroll 8
    for (int i = static_cast<int>(threadIdx.x); i < kWidth * kPairs; i += kThreads) {
      const int row = i / kPairs;
      const int pair = i % kPairs;
      const int place = pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4;
      element_at<uint32_t>(shared + row * Layout<kWidth>::kPitch + place * 4) =
          gpu::pack_pair<T>(gpu::widen(element_at<Given>(matrix.at(row, 2 * pair))),
                            gpu::widen(element_at<Given>(matrix.at(row, 2 * pair + 1))));
    }
  });
}

// The warp's 16 staged heads times the matrix. Lanes 4q to 4q + 3 get heads 2q and 2q + 1, which
// are of their own lane group's run, so they know where those go.
template <class T, int kWidth>
SEAMOPS_DEVICE void multiply(const char* heads, const char* matrix,
                             Floats<> (&result)[2][kWidth / 32]) {
  constexpr int kPitch = Layout<kWidth>::kPitch;
  const int row = static_cast<int>(threadIdx.x) % kTile;
  const int column_bytes = static_cast<int>(threadIdx.x) / kTile % 2 * 16;
  const char* left_rows = heads + (row % 8 * 2 + row / 8) * kPitch + column_bytes;
  const char* right_rows = matrix + row * kPitch + column_bytes;
#pragma unroll 2
  for (int k = 0; k < kWidth; k += kTile) {
    const gpu::Tile left = gpu::load_tile<false>(left_rows + 2 * k);
#pragma unroll
    for (int n = 0; n < kWidth; n += kTile) {
      const gpu::Tile right = gpu::load_tile<true>(right_rows + k * kPitch + 2 * n);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int element = n % 32 / 4 + 2 * half;
        gpu::multiply_add<T>(left, right, half, &result[0][n / 32][element],
                             &result[1][n / 32][element]);
      }
    }
  }
}

template <class T, int kWidth>
SEAMOPS_DEVICE void rotate_run(const Plan& plan, const Tiling& tiling, const Run& run,
                               const Columns& columns, const Stage<T>& stage,
                               const char* warp_heads) {
  constexpr int kLanes = Layout<kWidth>::kLanes;
  const Part& part = plan.parts[run.part];
  stage.start_loading(part, run, columns);
  const HeadTransform<kLanes> transform(plan, part, columns, run.token);
  const Place place = tiling.place_of(part, run.token, transform.token());
  gpu::await_copies();
#pragma unroll 2
  for (int i = 0; i < run.length; ++i) {
    Floats<> x[2];
    stage.read(i, x);
    transform.apply(x);
#pragma unroll
    for (int c = 0; c < 2; ++c) gpu::store(stage.at(i, c), gpu::pack<T>(x[c]));
  }
  vendor::sync_wave();

  constexpr int kChunks = kWidth / 32;
  Floats<> rotated[2][kChunks] = {};
  multiply<T, kWidth>(warp_heads, gpu::shared_memory(), rotated);

  int quad_columns[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c)
    quad_columns[c] = 32 * c + static_cast<int>(threadIdx.x) % 4 * kChunk;
  const int quad = static_cast<int>(threadIdx.x) % kLanes / 4;
  HeadWriter<T, 4, kChunks> writer(part, run.head(2 * quad), run.head_step, quad_columns, true);
  writer.aim(place);
  writer.write(rotated[0]);
  writer.write(rotated[1]);
}

template <class T, int kWidth>
__global__ SEAMOPS_LAUNCH_BOUNDS(kThreads, Layout<kWidth>::kResidentBlocks) void rotating_prologue(
    const SEAMOPS_GRID_CONSTANT Plan plan, const SEAMOPS_GRID_CONSTANT Tiling tiling,
    FaultSink faults) {
  using L = Layout<kWidth>;
  char* const heads = gpu::shared_memory() + L::kMatrixBytes;
  char* const group_heads = heads + threadIdx.x / L::kLanes * L::kRunLength * L::kPitch;
  gpu::await_predecessor();
  stage_matrix<T, kWidth>(plan.rotation, gpu::shared_memory());
  __syncthreads();

#pragma unroll 1
  for (uint32_t block = blockIdx.x; block < tiling.blocks(); block += gridDim.x) {
    const Run run = tiling.run(block, threadIdx.x / L::kLanes, L::kGroups);
    const Columns columns(plan, plan.parts[run.part], threadIdx.x % L::kLanes);
    const Stage<T> stage{{group_heads + 2 * columns.first[0], group_heads + 2 * columns.first[1]},
                         L::kPitch};
    if (plan.parts[run.part].gets_rotation) {
      rotate_run<T, kWidth>(plan, tiling, run, columns, stage,
                            heads + threadIdx.x / 32 * kTile * L::kPitch);
    } else {
      stream_run<T, L::kLanes>(plan, tiling, run, columns, stage);
    }
    vendor::sync_wave();
  }
  record_faults(plan.tokens, faults, gridDim.x - 1 - blockIdx.x, gridDim.x);
}

template <int kWidth>
bool try_launch(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  using L = Layout<kWidth>;
  const runtime::Device& device = runtime::device(stream.device);
  const Tiling tiling(plan, L::kGroups, L::kRunLength);
  if (L::kSharedBytes > device.max_shared_bytes || tiling.blocks() >= gpu::Divisor::kLimit)
    return false;
  const int64_t resident =
      lesser<int64_t>(L::kResidentBlocks, device.max_shared_bytes / L::kSharedBytes);
  const gpu::Grid grid{lesser(tiling.blocks(), resident * device.multiprocessors), kThreads,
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
      !gpu::has_tensor_cores(runtime::device(stream.device))) {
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
