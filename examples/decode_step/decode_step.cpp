// A decode step in C++ with no PyTorch: the attention prologue on one stream, then an MoE combine
// on another, captured once in a graph and replayed for each token. Q's heads stand in for the
// experts' rows. Each step is checked against the CPU back end.
//
// It uses CUDA's names, which seamops::compat gives HIP too.
#include <cuda_runtime.h>
#include <seamops/attention.h>
#include <seamops/moe.h>
#include <seamops/runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <type_traits>
#include <vector>

namespace {

using seamops::runtime::Buffer;
using seamops::runtime::Stream;

constexpr int64_t kBatch = 4, kQHeads = 8, kKvHeads = 2, kWidth = 128, kSteps = 16;
constexpr int kSkipped = 77;

void check(seamops_status status) {
  if (status != SEAMOPS_OK) throw seamops::Error(status, seamops_last_error());
}

// A tensor with a copy on the host and one on the GPU.
template <class T>
class Mirrored {
 public:
  explicit Mirrored(const std::vector<int64_t>& shape) {
    size_t count = 1;
    for (const int64_t size : shape) count *= size;
    host.resize(count);
    buffer_ = Buffer(count * sizeof(T));
    const seamops_dtype dtype = std::is_same_v<T, float> ? SEAMOPS_FLOAT32 : SEAMOPS_INT32;
    const auto rank = static_cast<int32_t>(shape.size());
    on_cpu_ = seamops_contiguous(host.data(), SEAMOPS_CPU, dtype, rank, shape.data());
    on_gpu_ =
        seamops_contiguous(buffer_.data(), Stream::current().device(), dtype, rank, shape.data());
    upload();
  }

  const seamops_tensor* on(bool gpu) const { return gpu ? &on_gpu_ : &on_cpu_; }

  void upload() const {
    SEAMOPS_CHECK(cudaMemcpyAsync(buffer_.data(), host.data(), buffer_.size(),
                                  cudaMemcpyHostToDevice, Stream::current().native()));
  }

  // How far the GPU's copy is from the host's.
  float difference() const {
    std::vector<T> copy(host.size());
    SEAMOPS_CHECK(cudaMemcpyAsync(copy.data(), buffer_.data(), buffer_.size(),
                                  cudaMemcpyDeviceToHost, Stream::current().native()));
    Stream::current().synchronize();
    float largest = 0;
    for (size_t i = 0; i < copy.size(); ++i) {
      const float apart = std::abs(copy[i] - host[i]);
      largest = std::max(largest, std::isnan(apart) ? INFINITY : apart);
    }
    return largest;
  }

  std::vector<T> host;

 private:
  Buffer buffer_;
  seamops_tensor on_cpu_{};
  seamops_tensor on_gpu_{};
};

struct Layer {
  Layer() {
    for (int64_t i = 0; i < kSteps * kWidth; ++i) {
      const int64_t position = i / kWidth, pair = i % (kWidth / 2);
      const double angle = position * std::pow(10000, -2.0 * pair / kWidth);
      cos_sin.host[i] = i % kWidth < kWidth / 2 ? std::cos(angle) : std::sin(angle);
    }
    for (int i = 0; i < kBatch * kQHeads; ++i) token_table.host[i] = i;
    cos_sin.upload();
    token_table.upload();
  }

  // With no record it runs on the CPU, which ignores the stream.
  void prologue(const Stream& stream, seamops_fault_record* faults) const {
    const bool gpu = faults != nullptr;
    seamops_qkv_norm_rope_cache_args args;
    seamops_qkv_norm_rope_cache_init(&args, sizeof args);
    args.qkv = qkv.on(gpu);
    args.cos_sin = cos_sin.on(gpu);
    args.k_cache = k_cache.on(gpu);
    args.v_cache = v_cache.on(gpu);
    args.slot_mapping = slots.on(gpu);
    args.positions = positions.on(gpu);
    args.q_out = q.on(gpu);
    check(seamops_qkv_norm_rope_cache(&args, nullptr, 0, stream.native(), faults));
  }

  void combine(const Stream& stream, seamops_fault_record* faults) const {
    const bool gpu = faults != nullptr;
    const int64_t shape[] = {kBatch * kQHeads, kWidth};
    const seamops_tensor rows =
        seamops_contiguous(q.on(gpu)->data, q.on(gpu)->device, SEAMOPS_FLOAT32, 2, shape);
    seamops_moe_combine_args args;
    seamops_moe_combine_init(&args, sizeof args);
    args.rows = &rows;
    args.token_table = token_table.on(gpu);
    args.scale = 1.0 / kQHeads;
    args.out = out.on(gpu);
    check(seamops_moe_combine(&args, nullptr, 0, stream.native(), faults));
  }

  // The graph reads the same addresses on every replay, so new inputs are copied into place.
  void feed(int step) {
    std::mt19937 random(step);
    for (float& value : qkv.host) value = std::normal_distribution<float>()(random);
    for (int request = 0; request < kBatch; ++request) {
      positions.host[request] = step;
      slots.host[request] = request * kSteps + step;
    }
    qkv.upload();
    positions.upload();
    slots.upload();
  }

  Mirrored<float> qkv{{kBatch, kQHeads + 2 * kKvHeads, kWidth}};
  Mirrored<float> cos_sin{{kSteps, kWidth}};
  Mirrored<float> k_cache{{kBatch, kSteps, kKvHeads, kWidth}};
  Mirrored<float> v_cache{{kBatch, kSteps, kKvHeads, kWidth}};
  Mirrored<float> q{{kBatch, kQHeads, kWidth}};
  Mirrored<float> out{{kBatch, kWidth}};
  Mirrored<int32_t> positions{std::vector{kBatch}};
  Mirrored<int32_t> slots{std::vector{kBatch}};
  Mirrored<int32_t> token_table{{kBatch, kQHeads}};
};

cudaGraphExec_t capture(const Layer& layer, seamops_fault_record* faults) {
  const Stream attention = Stream::current();
  const Stream experts = Stream::from_pool(-1);
  SEAMOPS_CHECK(cudaStreamBeginCapture(attention.native(), cudaStreamCaptureModeGlobal));
  layer.prologue(attention, faults);
  experts.wait(attention);
  layer.combine(experts, faults);
  attention.wait(experts);

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t step = nullptr;
  SEAMOPS_CHECK(cudaStreamEndCapture(attention.native(), &graph));
  SEAMOPS_CHECK(cudaGraphInstantiateWithFlags(&step, graph, 0));
  SEAMOPS_CHECK(cudaGraphDestroy(graph));
  return step;
}

bool decode() {
  const Stream stream = Stream::from_pool();
  const seamops::runtime::StreamGuard guard(stream);
  seamops_fault_record* faults = nullptr;
  check(seamops_fault_record_create(stream.device(), &faults));
  const std::unique_ptr<seamops_fault_record, void (*)(seamops_fault_record*)> owner(
      faults, seamops_fault_record_destroy);

  Layer layer;
  auto* const graph = capture(layer, faults);
  float worst = 0;
  for (int step = 0; step < kSteps; ++step) {
    layer.feed(step);
    SEAMOPS_CHECK(cudaGraphLaunch(graph, stream.native()));
    layer.prologue(stream, nullptr);
    layer.combine(stream, nullptr);
    worst = std::max(
        {worst, layer.out.difference(), layer.k_cache.difference(), layer.v_cache.difference()});
    check(seamops_fault_record_take(faults, nullptr));
  }
  SEAMOPS_CHECK(cudaGraphExecDestroy(graph));
  std::printf("%d steps on %s are within %.1e of the CPU's\n", static_cast<int>(kSteps),
              seamops::runtime::properties(stream.device()).name.c_str(), worst);
  return worst < 1e-5;
}

}  // namespace

int main() {
  if (seamops::runtime::device_count() == 0) {
    std::printf("Skipped, as it needs a GPU: %s\n", seamops::runtime::why_no_devices().c_str());
    return kSkipped;
  }
  try {
    return decode() ? 0 : 1;
  } catch (const seamops::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
