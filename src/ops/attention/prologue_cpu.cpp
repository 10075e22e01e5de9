// The prologue on a CPU. A thread takes a range of tokens. For each it stages the cosines and sines
// once; each head is then widened into a buffer in L1, worked on there, and narrowed to where it
// goes. Heads pass in fours, so that the dense rotation reads its matrix once for all four.
// Meanwhile the same head of the next token is on its way from memory.
#include "core/scaling.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/attention/prologue.h"

namespace seamops::attention {
namespace {

using namespace cpu;

constexpr int kBatch = 4;

// What all threads read.
struct Weights {
  alignas(64) float gamma[2][kMaxHeadWidth];  // for Q and K, with the offset added
  const float* rotation = nullptr;
  int64_t rotation_pitch = 0;

  Weights(const Plan& plan, float* workspace) {
    const int width = plan.head_width();
    for (int part = 0; part < 2; ++part) {
      if (!plan.parts[part].gamma) continue;
      load_row(row_of(plan.parts[part].gamma), width, gamma[part]);
      for (int i = 0; i < width; ++i) gamma[part][i] += plan.gamma_offset;
    }
    if (!plan.rotation) return;
    rotation = workspace;
    rotation_pitch = round_up<int64_t>(width, kRotationPadding);
    for (int row = 0; row < width; ++row) {
      float* values = workspace + row * rotation_pitch;
      load_row(row_of(plan.rotation, row), width, values);
      for (int64_t i = width; i < rotation_pitch; ++i) values[i] = 0;
    }
  }
};

// One token's cosines and sines.
class Angles {
 public:
  void load(const Plan& plan, const Token& token) {
    const Rope& rope = plan.rope;
    pairs_ = rope.pairs;
    adjacent_ = rope.adjacent;
    if (plan.tokens.axes == 3) {
      for (int pair = 0; pair < pairs_; ++pair) {
        const int64_t position = token.position_on(rope.axis_of(pair));
        cos_[pair] = rope.table.float_at(position, pair);
        sin_[pair] = rope.table.float_at(position, pairs_ + pair);
      }
    } else {
      load_row(row_of(rope.table, token.position[0], 0), pairs_, cos_);
      load_row(row_of(rope.table, token.position[0], pairs_), pairs_, sin_);
    }
    if (!adjacent_) return;
    // One cosine and one signed sine an element, so that a swap of neighbours does the pairing.
    for (int64_t pair = pairs_ - 1; pair >= 0; --pair) {
      cos_[2 * pair] = cos_[2 * pair + 1] = cos_[pair];
      sin_[2 * pair + 1] = sin_[pair];
      sin_[2 * pair] = -sin_[2 * pair + 1];
    }
  }

  int width() const { return 2 * pairs_; }

  // Stores in x the turned values of `read(i, V{})`, where V is Floats or float.
  template <class Read>
  SEAMOPS_INLINE void apply(float* x, Read read) const {
    adjacent_ ? turn_neighbours(x, read) : turn_halves(x, read);
  }

 private:
  template <class Read>
  SEAMOPS_INLINE void turn_halves(float* x, Read read) const {
    const int64_t pairs = pairs_;
    for_each_vector(pairs, [&]<class V>(int64_t i, V) {
      const V a = read(i, V{});
      const V b = read(pairs + i, V{});
      const V cos = load_as<V>(cos_ + i);
      const V sin = load_as<V>(sin_ + i);
      store_as(x + i, a * cos - b * sin);
      store_as(x + pairs + i, b * cos + a * sin);
    });
  }

  template <class Read>
  SEAMOPS_INLINE void turn_neighbours(float* x, Read read) const {
    const int64_t count = width();
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const Floats values = read(i, Floats{});
      store(x + i, values * cpu::load(cos_ + i) + exchange_lanes<1>(values) * cpu::load(sin_ + i));
    }
    for (; i < count; i += 2) {
      const float a = read(i, 0.0F);
      const float b = read(i + 1, 0.0F);
      x[i] = a * cos_[i] + b * sin_[i];
      x[i + 1] = b * cos_[i + 1] + a * sin_[i + 1];
    }
  }

  alignas(64) float cos_[kMaxHeadWidth];
  alignas(64) float sin_[kMaxHeadWidth];
  int pairs_ = 0;
  bool adjacent_ = false;
};

using Batch = float[kBatch][kMaxValueWidth + 16];  // the padding keeps rows in different cache sets

// Returns the sum of its squares.
SEAMOPS_INLINE float load_head(Row source, int width, float* x) {
  Products squares;
  read_row(source, width, [&](int64_t i, auto values) {
    store_as(x + i, values);
    squares.add(values, values);
  });
  return squares.sum();
}

SEAMOPS_INLINE float norm_factor(const Plan& plan, float squares) {
  return 1.0F / __builtin_sqrtf(squares / static_cast<float>(plan.head_width()) + plan.eps);
}

// Both in one pass, if there are `angles`.
SEAMOPS_INLINE void norm_then_rope(float* x, int width, float factor, const float* gamma,
                                   const Angles* angles) {
  const auto normed = [=]<class V>(int64_t i, V) {
    return load_as<V>(x + i) * factor * load_as<V>(gamma + i);
  };
  const int64_t turned = angles != nullptr ? angles->width() : 0;
  if (angles != nullptr) angles->apply(x, normed);
  for_each_vector(width - turned, [=]<class V>(int64_t i, V) {
    store_as(x + turned + i, normed(turned + i, V{}));
  });
}

// heads @ M, in strips of two vectors. Partial sums of 32 terms keep the error near a BLAS's.
void rotate(Batch& heads, int count, int width, const Weights& weights) {
  constexpr int kTerms = 32;
  alignas(64) float result[kBatch][kMaxHeadWidth];
  for (int h = 0; h < kBatch; ++h) {
    std::memset(result[h], 0, weights.rotation_pitch * sizeof(float));
    if (h >= count) std::memset(heads[h], 0, width * sizeof(float));
  }
  for (int first = 0; first < width; first += kTerms) {
    for (int column = 0; column < width; column += 2 * kLanes) {
      Floats sums[kBatch][2] = {};
      for (int row = first; row < lesser(first + kTerms, width); ++row) {
        const float* strip = weights.rotation + row * weights.rotation_pitch + column;
        for (int h = 0; h < kBatch; ++h) {
          sums[h][0] += heads[h][row] * load(strip);
          sums[h][1] += heads[h][row] * load(strip + kLanes);
        }
      }
      for (int h = 0; h < kBatch; ++h) {
        float* total = result[h] + column;
        store(total, load(total) + sums[h][0]);
        store(total + kLanes, load(total + kLanes) + sums[h][1]);
      }
    }
  }
  for (int h = 0; h < count; ++h) std::memcpy(heads[h], result[h], width * sizeof(float));
}

void store_head(float* x, const Part& part, Place place, int head, Row out) {
  const Row scale = row_of(part.scale, place.block, place.row, head);
  switch (part.scaling) {
    case Scaling::none: return store_row(x, part.width, out);
    case Scaling::fixed: return quantise_row(x, part.width, 1 / element_at<float>(scale.data), out);
    case Scaling::fixed_per_channel: {
      alignas(64) float scales[kMaxValueWidth];
      load_row(scale, part.width, scales);
      for_each_vector(part.width, [&]<class V>(int64_t i, V) {
        store_as(x + i, load_as<V>(x + i) / load_as<V>(scales + i));
      });
      return quantise_row(x, part.width, 1, out);
    }
    case Scaling::per_head: {
      const float found = amax_scale(largest_magnitude(x, part.width), part.format);
      element_at<float>(scale.data) = found;
      return quantise_row(x, part.width, 1 / found, out);
    }
    case Scaling::mx:
      for (int64_t block = 0; block < part.width / kMxBlock; ++block) {
        const int64_t first = block * kMxBlock;
        const uint8_t exponent = mx_exponent(largest_magnitude(x + first, kMxBlock), part.format);
        element_at<uint8_t>(scale.data + block * scale.stride) = exponent;
        quantise_row(x + first, kMxBlock, mx_reciprocal(exponent), out.from(first));
      }
  }
}

// A token's number, and its place in one part's destination.
struct Turn {
  int64_t t;
  Place place;
};

void run_part(const Plan& plan, const Weights& weights, const Angles& angles, int index, Turn now,
              Turn next) {
  const Part& part = plan.parts[index];
  const Place place = now.place;
  if (next.place.row < 0) next.place = place;
  const auto source = [&](int head) {
    return row_of(part.source, now.t, head).before(part.source.at(next.t, head));
  };
  const auto destination = [&](int head) {
    return row_of(part.destination, place.block, place.row, head)
        .before(part.destination.at(next.place.block, next.place.row, head));
  };
  if (part.is_copy()) {
    for (int head = 0; head < part.heads; ++head)
      copy_row(source(head), part.width, destination(head));
    return;
  }
  const bool norms_first = part.gamma && !plan.norm_after_rope;
  alignas(64) Batch heads;
  for (int first = 0; first < part.heads; first += kBatch) {
    const int count = lesser(kBatch, part.heads - first);
    // A batch's factors are found first, so that their square roots overlap.
    float factors[kBatch];
    for (int h = 0; h < count; ++h) {
      float* const x = heads[h];
      float squares = load_head(source(first + h), part.width, x);
      if (part.gets_rope && !norms_first) {
        angles.apply(x, [=]<class V>(int64_t i, V) { return load_as<V>(x + i); });
        if (part.gamma) squares = dot(x, x, part.width);
      }
      factors[h] = norm_factor(plan, squares);
    }
    for (int h = 0; h < count && part.gamma; ++h) {
      norm_then_rope(heads[h], part.width, factors[h], weights.gamma[index],
                     part.gets_rope && norms_first ? &angles : nullptr);
    }
    if (part.gets_rotation) rotate(heads, count, part.width, weights);
    for (int h = 0; h < count; ++h)
      store_head(heads[h], part, place, first + h, destination(first + h));
  }
}

}  // namespace

template <>
void run_cpu_kernel<kIsa>(const Plan& plan, float* workspace) {
  const Weights weights(plan, workspace);
  const int64_t token_bytes =
      int64_t{plan.total_heads()} * plan.widest() * size_of(plan.input_type()) * 2;
  if (plan.total_heads() == 0) return;
  parallel_for(plan.tokens.count, token_bytes, [&](int64_t begin, int64_t end) {
    Angles angles;
    Token next = plan.tokens.locate(begin);
    for (int64_t t = begin; t < end; ++t) {
      const Token token = next;
      const int64_t next_t = lesser(t + 1, end - 1);
      next = plan.tokens.locate(next_t);
      if (plan.rope.pairs > 0) angles.load(plan, token);
      for (int index = 0; index < Plan::kParts; ++index) {
        const Part& part = plan.parts[index];
        if (const Place place = plan.place_of(part, t, token); place.row >= 0)
          run_part(plan, weights, angles, index, {t, place},
                   {next_t, plan.place_of(part, next_t, next)});
      }
    }
  });
}

}  // namespace seamops::attention
