// The sums of reduction.h on a GPU. A thread takes one piece of the columns of a few sums, and its
// neighbours take the other pieces. Threads share nothing, so no lane idles at any width. A thread
// loads a batch of terms before it adds any, and a batch runs on into the next sequences, so short
// ones keep as many loads in flight.
#include "gpu/tasks.cuh"
#include "ops/jagged/search.cuh"
#include "ops/jagged/terms.cuh"

namespace seamops::jagged {
namespace {

constexpr int kBlocksOnSm = 4;
constexpr int kTermsInGroup =
    16;                          // a thread takes short sequences until they average so many terms
constexpr int kMostInGroup = 8;  // but no more sequences than this
constexpr int kThreadsOnSm = 1024;  // and only where each SM still gets so many threads
constexpr int kPartialsForWarp = 8;
constexpr int kPartialsInFlight = 32;

// NaN if either is.
SEAMOPS_DEVICE float larger(float a, float b) {
#if SEAMOPS_SM >= 80
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || isnan(a) ? a : b;
#endif
}

// What a kernel knows of the terms. Each thing that it need not allow for saves it instructions and
// registers.
enum class Terms : uint8_t { rows, ids, any };

// How many terms a thread has in flight. More of them did better than more warps.
template <Terms kTerms>
constexpr int kTermsInFlight = kTerms == Terms::rows ? 12 : 8;

// One piece of each of some consecutive terms.
template <class Reader, Terms kTerms>
class Batch {
 public:
  using Values = Floats<Reader::kCount>;
  static constexpr int kBatch = kTermsInFlight<kTerms>;

  SEAMOPS_DEVICE Batch(const Reduction& pass, int64_t column) : pass_(pass), column_(column) {}

  // From here on, terms are counted from `origin`, which keeps their numbers small.
  SEAMOPS_DEVICE void count_from(int64_t origin) {
    const int64_t moved = origin - origin_;
    const bool keeps_terms = moved >= 0 && moved < end_;
    first_ = keeps_terms ? first_ - static_cast<int>(moved) : 0;
    end_ = keeps_terms ? end_ - static_cast<int>(moved) : 0;
    origin_ = origin;
  }

  SEAMOPS_DEVICE bool saw_bad_id() const { return saw_bad_id_; }
  SEAMOPS_DEVICE bool has(int term) const { return term >= first_ && term < end_; }

  SEAMOPS_DEVICE void load(int first, int horizon) {
    first_ = first;
    end_ = lesser(first + kBatch, horizon);
    const int count = end_ - first;
    char* const start = pass_.table.data + column_ * Reader::element_stride(pass_.table);
    if (kTerms == Terms::rows) {
      char* row = start + (origin_ + first) * pass_.table.stride[0];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, row += pass_.table.stride[0]) {
        if (i < count) pieces_[i] = Reader::load(row, pass_.table.dtype);
      }
      present_ = (1U << count) - 1;
      return;
    }
    const bool has_ids = kTerms == Terms::ids || pass_.ids;
    FetchedIndex ids[kBatch];
    if (has_ids) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        ids[i] = pass_.ids.fetch_index(origin_ + first + lesser(i, count - 1));
      gpu::prefetch_to_l2(pass_.ids.at(origin_ + lesser(first + 2 * kBatch, horizon) - 1));
    }
    present_ = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t id = has_ids ? ids[i].value() : origin_ + first + i;
      saw_bad_id_ |= has_ids && id >= pass_.table_rows;
      if (i >= count || !pass_.is_row(id)) continue;
      present_ |= 1U << i;
      pieces_[i] = Reader::load(start + id * pass_.table.stride[0], pass_.table.dtype);
      if (is_scaled()) scales_[i] = pass_.scale_bits({nullptr, pass_.scales.at(id)}, column_);
    }
    if (!is_weighted()) return;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if ((present_ >> i & 1) != 0)
        weights_[i] = load_bits(pass_.weights.at(origin_ + first + i), pass_.weights.dtype);
    }
  }

  // Adds those of its terms that are from `term` to `end`, and moves `term` past them. Returns how
  // many were not padding.
  SEAMOPS_DEVICE int add(int& term, int end, Values& sums) const {
    const int stop = lesser(end, end_);
    const uint32_t wanted = present_ & ((1U << (stop - first_)) - (1U << (term - first_)));
    term = stop;
    const auto each = [&](auto combine) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if ((wanted >> i & 1) == 0) continue;
        Values values = Reader::values(pass_, pieces_[i]);
        if (is_scaled()) values *= pass_.scale_from(scales_[i]);
        const float weight = float_from(weights_[i], pass_.weights.dtype);
#pragma unroll
        for (int c = 0; c < Reader::kCount; ++c) sums[c] = combine(weight, values[c], sums[c]);
      }
    };
    if (kTerms != Terms::ids && Reader::kMayTakeMax && pass_.is_max) {
      each([](float, float value, float most) { return larger(value, most); });
    } else if (is_weighted()) {
      each([](float weight, float value, float sum) { return fmaf(weight, value, sum); });
    } else {
      each([](float, float value, float sum) { return sum + value; });
    }
    return __popc(wanted);
  }

 private:
  SEAMOPS_DEVICE bool is_scaled() const { return Reader::kMayBeScaled && pass_.scales; }
  SEAMOPS_DEVICE bool is_weighted() const { return kTerms == Terms::any && pass_.weights; }

  const Reduction& pass_;
  int64_t origin_ = 0;
  int64_t column_;
  Reader::Piece pieces_[kBatch] = {};
  uint32_t scales_[kBatch] = {};
  uint32_t weights_[kBatch] = {};
  int first_ = 0;
  int end_ = 0;
  uint32_t present_ = 0;
  bool saw_bad_id_ = false;
};

template <int kCount>
SEAMOPS_DEVICE void store_sum(const Reduction& pass, const Sum& sum, int64_t column, int64_t count,
                              Floats<kCount> sums) {
  if (sum.is_partial && column == 0) pass.next.counts[sum.row] = count;
  sums *= pass.factor_for(sum, greater<int64_t>(count, 1));
  const View<2>& to = sum.is_partial ? pass.next.sums : pass.out;
  gpu::store_as(to.at(sum.row, column), to.dtype, sums);
}

// In the first pass, a task's threads take a group of sequences or one slot. Warps of the two kinds
// take turns while both last, so that the search for a chunk that does not exist hides behind
// loads.
struct Tasks {
  WideDivisor pieces;
  int group;
  int64_t groups;
  int64_t checks;
  int64_t checking_warps;  // which come first
  int64_t group_warps;
  int64_t slot_warps;

  SEAMOPS_INLINE int64_t warps() const { return checking_warps + group_warps + slot_warps; }
};

template <class Reader, Terms kTerms>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, kBlocksOnSm) void first_pass(
    const SEAMOPS_GRID_CONSTANT Reduction pass, const SEAMOPS_GRID_CONSTANT Tasks tasks,
    FaultSink faults) {
  gpu::await_predecessor();
  gpu::with_own_task(tasks.warps(), [&](int64_t warp) {
    if (warp < tasks.checking_warps) {
      return check_indices(pass, warp * gpu::kWarp + gpu::lane(), tasks.checks,
                           tasks.checking_warps * gpu::kWarp, faults);
    }
    // The two kinds alternate by whole blocks, since a block lasts as long as its slowest warp.
    warp -= tasks.checking_warps;
    const int64_t pairs = lesser(tasks.group_warps, tasks.slot_warps);
    const bool is_paired = warp < 2 * pairs;
    const bool is_slot = is_paired ? (warp & gpu::kTaskWarps) != 0 : tasks.group_warps == pairs;
    const int64_t first_thread =
        gpu::kWarp * (is_paired
                          ? warp / (2 * gpu::kTaskWarps) * gpu::kTaskWarps + warp % gpu::kTaskWarps
                          : warp - pairs);
    const auto [number, piece] = tasks.pieces.divide(first_thread + gpu::lane());
    const int64_t column = piece * Reader::kCount;
    Sequences among{};
    if (is_slot) {
      const auto row_of = [&](int lane) {
        return tasks.pieces.divide(first_thread + lane).quotient * kChunk;
      };
      among = sequences_between(pass.level, row_of(0), row_of(gpu::kWarp - 1));
    }
    if (number >= (is_slot ? pass.next.slots : tasks.groups)) return;

    // A batch runs on into the group's next sequences, where they are all short.
    auto sequence = static_cast<int32_t>(is_slot ? 0 : number * tasks.group);
    const int32_t last =
        is_slot ? 0 : sequence + lesser(pass.level.sequences - sequence, tasks.group) - 1;
    const int64_t group_end = is_slot ? 0 : pass.level.start_of(last + 1);
    Sum sum = is_slot ? pass.chunk_sum(number, piece == 0, among) : pass.short_sum(sequence);
    Batch<Reader, kTerms> batch(pass, column);
#pragma unroll 1
    while (true) {
      if (sum) {
        Floats<Reader::kCount> sums;
#pragma unroll
        for (float& each : sums.value) each = pass.is_max && sum.terms.count > 0 ? -INFINITY : 0;
        const auto count = static_cast<int>(sum.terms.count);
        const int horizon =
            count + static_cast<int>(lesser<int64_t>(
                        greater<int64_t>(group_end - sum.terms.end(), 0), kTermsInFlight<kTerms>));
        batch.count_from(sum.terms.first);
        int present = 0;
#pragma unroll 1
        for (int term = 0; term < count;) {
          if (!batch.has(term)) batch.load(term, horizon);
          present += batch.add(term, count, sums);
        }
        store_sum(pass, sum, column, present, sums);
        if (__builtin_expect(batch.saw_bad_id() && piece == 0, 0)) {
          const int64_t first = pass.offset_checks() + sum.terms.first;
          check_indices(pass, first, first + count, 1, faults);
        }
      }
      if (sequence == last) return;
      sum = pass.short_sum(++sequence);
    }
  });
}

template <class Reader, Terms kTerms>
void launch_first_pass(const Reduction& pass, const runtime::Stream& stream, FaultSink faults) {
  const int64_t pieces = pass.width / Reader::kCount;
  const int64_t sequences = pieces == 0 ? 0 : pass.level.sequences;
  const int64_t short_enough = kTermsInGroup * sequences / (pass.level.children + 1);
  const int64_t to_spare =
      sequences * pieces / (kThreadsOnSm * runtime::properties(stream.device()).multiprocessors);
  const int64_t group =
      greater<int64_t>(lesser<int64_t>(lesser(short_enough, to_spare), kMostInGroup), 1);
  const int64_t groups = ceil_div(sequences, group);
  // Ids are checked by the threads that read their rows, if there are any.
  const int64_t checks = pieces == 0 ? pass.check_count() : pass.offset_checks();
  const auto in_blocks = [](int64_t threads) {
    return ceil_div<int64_t>(threads, gpu::kTaskThreads) * gpu::kTaskWarps;
  };
  const Tasks tasks{.pieces = WideDivisor(pieces),
                    .group = static_cast<int>(group),
                    .groups = groups,
                    .checks = checks,
                    .checking_warps = in_blocks(checks),
                    .group_warps = in_blocks(groups * pieces),
                    .slot_warps = in_blocks(pass.next.slots * pieces)};
  gpu::launch(first_pass<Reader, kTerms>, gpu::grid_for_tasks(tasks.warps(), stream), stream, pass,
              tasks, faults);
}

// A later pass has few bytes, and they are in L2, so its time is that of its chain of loads. A warp
// looks at a few terms at once for the sums that start there, and a lane adds one column of each.
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads,
                                 8) void later_pass(const SEAMOPS_GRID_CONSTANT Reduction pass,
                                                    WideDivisor spans, int64_t warps) {
  gpu::await_predecessor();
  gpu::with_own_task(warps, [&](int64_t warp) {
    const auto [group, span] = spans.divide(warp);
    const int64_t column = lesser(span * gpu::kWarp + gpu::lane(), pass.width - 1);
    const int64_t own_term = group * kPartialsForWarp + gpu::lane();
    const Sum own = gpu::lane() < kPartialsForWarp && own_term < pass.table_rows
                        ? pass.sum_from(own_term)
                        : Sum{};
    for (uint32_t found = vendor::ballot(static_cast<bool>(own)); found != 0;) {
      const int lane = gpu::take_first(found);
      const auto from_lane = [lane](long long value) { return vendor::shuffle(value, lane); };
      const Sum sum{{from_lane(own.terms.first), from_lane(own.terms.count)},
                    from_lane(own.row),
                    vendor::shuffle(static_cast<int>(own.is_partial), lane) != 0};
      const float none = pass.is_max ? -INFINITY : 0;
      float total = none;
      char* row = pass.table.at(sum.terms.first, column);
#pragma unroll 1
      for (auto left = static_cast<int>(sum.terms.count); left > 0; left -= kPartialsInFlight) {
        float terms[kPartialsInFlight];
#pragma unroll
        for (int i = 0; i < kPartialsInFlight; ++i, row += pass.table.stride[0])
          terms[i] = i < left ? element_at<float>(row) : none;
#pragma unroll
        for (const float term : terms) total = pass.is_max ? larger(term, total) : total + term;
      }
      long long count = 0;
      if (pass.counts != nullptr) {
        for (int i = gpu::lane(); i < sum.terms.count; i += gpu::kWarp)
          count += pass.counts[sum.terms.first + i];
#pragma unroll
        for (int mask = 1; mask < gpu::kWarp; mask *= 2) count += vendor::shuffle_xor(count, mask);
      }
      if (span * gpu::kWarp + gpu::lane() < pass.width)
        store_sum(pass, sum, column, count, Floats<1>{total});
    }
  });
}

void launch_later_pass(const Reduction& pass, const runtime::Stream& stream) {
  const int64_t spans = ceil_div<int64_t>(pass.width, gpu::kWarp);
  const int64_t warps = ceil_div<int64_t>(pass.table_rows, kPartialsForWarp) * spans;
  gpu::launch(later_pass, gpu::grid_for_tasks(warps, stream), stream, pass, WideDivisor(spans),
              warps);
}

}  // namespace

void launch_reduction(const Reduction& pass, const runtime::Stream& stream, FaultSink faults) {
  if (pass.depth > 0) return launch_later_pass(pass, stream);
  const auto launch = [&]<class Reader>(Reader) {
    if constexpr (!Reader::kMayBeScaled) {
      if (!pass.ids) return launch_first_pass<Reader, Terms::rows>(pass, stream, faults);
      if (!pass.weights) return launch_first_pass<Reader, Terms::ids>(pass, stream, faults);
    }
    launch_first_pass<Reader, Terms::any>(pass, stream, faults);
  };
  if (!pass.scales) return with_float_reader(pass, pass.out, launch);
  if (pass.block.value() % gpu::kVector == 0 &&
      gpu::divide_into(gpu::kVector, pass.width, pass.table, pass.out)) {
    return launch(VectorReader<uint8_t>{});
  }
  launch(ElementReader{});
}

}  // namespace seamops::jagged
