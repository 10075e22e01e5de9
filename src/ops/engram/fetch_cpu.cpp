// Fetching on a CPU. A thread takes a range of the ids, and asks for rows some way ahead of their
// turn.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/engram/fetch.h"

namespace seamops::engram {
namespace {

using namespace cpu;

// `decoded` has the value of each fp8 code.
void convert_row(const FetchPlan& plan, const FetchPlan::Source& source, const float* decoded,
                 Row row, Row out) {
  constexpr int64_t kTile = 1024;
  alignas(64) float values[kTile];
  const int64_t block = plan.scales ? plan.block.value() : plan.width;
  for (int64_t start = 0; start < plan.width; start += block) {
    for (int64_t first = start; first < start + block; first += kTile) {
      const int64_t count = lesser(start + block - first, kTile);
      if (plan.scales) {
        const float scale = plan.scale_from(plan.scale_bits(source, start));
        prefetch(row.from(first).next);
        for (int64_t i = 0; i < count; ++i)
          values[i] = scale * decoded[element_at<uint8_t>(row.from(first + i).data)];
      } else {
        load_row(row.from(first), count, values);
      }
      store_row(values, count, out.from(first));
    }
  }
}

}  // namespace

template <>
void fetch_on_cpu<kIsa>(const FetchPlan& plan) {
  if (plan.width == 0) return;
  float decoded[256];
  for (uint32_t code = 0; plan.scales && code < 256; ++code)
    decoded[code] = decode_fp8(code, plan.format);
  const int64_t row_bytes = plan.width * size_of(plan.table.dtype);
  const int64_t ahead = rows_ahead(row_bytes);
  parallel_for(plan.ids.count, 2 * row_bytes + 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t later = lesser(i + ahead, end - 1);
      const int64_t id = plan.ids[i];
      const Row out = row_of(plan.out[i]).before(plan.out[later].data);
      if (id < 0) {
        zero_row(plan.width, out);
        continue;
      }
      const FetchPlan::Source source = plan.source_of(id);
      const Row row{source.row, plan.table.element_stride(), plan.table.dtype,
                    plan.source_of(greater<int64_t>(plan.ids[later], 0)).row};
      if (plan.is_copy()) {
        copy_row(row, plan.width, out);
      } else {
        convert_row(plan, source, decoded, row, out);
      }
    }
  });
}

}  // namespace seamops::engram
