// jagged_reduce and embedding_bag, which both add up each sequence's *terms*: rows of the values,
// or rows of the table times their weights.
//
// A sequence of fewer than 2 * kChunk terms is added in order. A longer one is cut evenly into as
// many chunks of at least kChunk as it has room for, and the chunks' sums are the terms of a
// further *pass*. So the order follows from a sequence's length alone.
//
// A sequence thus has at least as many terms whose numbers are multiples of kChunk as it has
// chunks. Those are its chunks' *slots* in the workspace, so chunks are shared out with no scan.
#pragma once

#include <cstdint>

#include "core/workspace.h"
#include "cpu/isa.h"
#include "ops/engram/table.h"
#include "ops/jagged/level.h"
#include "seamops/runtime/stream.h"

namespace seamops::jagged {

inline constexpr int kChunkBits = 6;
inline constexpr int64_t kChunk = int64_t{1} << kChunkBits;

enum BagRule : int32_t { kIdPastTable = kRulesPerLevel };

// Sequences of a table's rows: those that the ids name, or with no ids the rows themselves.
struct Bags : engram::TableRows {
  Level level;
  int64_t width = 0;
  int64_t table_rows = 0;
  View<1> ids;

  SEAMOPS_INLINE bool is_row(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(table_rows);
  }

  SEAMOPS_INLINE bool is_in_a_bag(int64_t i) const {
    return i >= level.start_of(0) && i < level.start_of(level.sequences);
  }

  // The offsets, and then the ids.
  SEAMOPS_INLINE int64_t check_count() const {
    return offset_checks() + (ids ? level.children : 0);
  }
  SEAMOPS_INLINE int64_t offset_checks() const { return int64_t{level.sequences} + 1; }

  SEAMOPS_INLINE Fault find_fault(int64_t i) const {
    if (i <= level.sequences) return level.fault_at(i, 0);
    i -= offset_checks();
    const int64_t id = ids.index_at(i);
    return id >= table_rows && is_in_a_bag(i) ? Fault{kIdPastTable, i, id, table_rows} : Fault{};
  }
};

// Terms to add up, and the row that their sum goes to.
struct Sum {
  static constexpr int64_t kNowhere = -1;

  Range terms;
  int64_t row = kNowhere;
  bool is_partial = false;  // the row is a slot, and not the result's

  SEAMOPS_INLINE explicit operator bool() const { return row != kNowhere; }
};

// The chunks' sums that one pass leaves to the next.
struct Partials {
  View<2> sums;
  int64_t* counts = nullptr;  // of the terms that are not padding, for a mean
  int64_t slots = 0;
};

// One pass. The first has `depth` 0, and in the others the table is the partial sums.
struct Reduction : Bags {
  bool is_mean = false;
  bool is_max = false;
  int depth = 0;
  View<1> weights;
  View<2> out;
  const int64_t* counts = nullptr;  // of this pass's terms, after the first
  int32_t* owners = nullptr;        // for each slot of the first pass, its sequence or -1
  Partials next;

  // In the first pass: a whole sequence, if it is short.
  SEAMOPS_INLINE Sum short_sum(int64_t sequence) const {
    const Range terms = level.rows_of(sequence);
    return terms.count < 2 * kChunk ? Sum{terms, sequence} : Sum{};
  }

  // In the first pass: the chunk that has this slot, if one does.
  SEAMOPS_INLINE Sum chunk_sum(int64_t slot, bool notes_owner) const {
    return chunk_sum(slot, notes_owner, {0, level.sequences});
  }

  // The same, given some sequences that include the slot's.
  SEAMOPS_INLINE Sum chunk_sum(int64_t slot, bool notes_owner, Sequences among) const {
    const int32_t sequence =
        last_at_or_before(level.offsets, among.first, among.count, slot * kChunk);
    const Range terms = level.rows_of(sequence);
    const Sum sum = chunk_of(terms, slot - ceil_div(terms.first, kChunk));
    if (notes_owner) owners[slot] = sum ? sequence : -1;
    return sum;
  }

  // In a later pass: the sequence or the chunk that starts at this term, if one does.
  SEAMOPS_INLINE Sum sum_from(int64_t term) const {
    const int bits = depth * kChunkBits;
    const int32_t sequence = owners[term << (bits - kChunkBits)];
    if (sequence < 0) return {};
    const Range rows = level.rows_of(sequence);
    const Range terms{(rows.first + (int64_t{1} << bits) - 1) >> bits, rows.count >> bits};
    const int64_t place = term - terms.first;
    if (terms.count < 2 || place % kChunk != 0) return {};
    if (terms.count < 2 * kChunk) return place == 0 ? Sum{terms, sequence} : Sum{};
    return chunk_of(terms, place / kChunk);
  }

  // What multiplies a sum of so many terms, which must be at least one, as it is stored.
  SEAMOPS_INLINE float factor_for(const Sum& sum, int64_t count) const {
    return is_mean && !sum.is_partial ? 1 / static_cast<float>(count) : 1;
  }

 private:
  static SEAMOPS_INLINE Sum chunk_of(Range terms, int64_t chunk) {
    const int64_t chunks = terms.count >> kChunkBits;
    if (chunks < 2 || chunk < 0 || chunk >= chunks) return {};
    // The first chunks take one more of the spare terms than the others do.
    const auto spare = static_cast<uint32_t>(terms.count & (kChunk - 1));
    const auto sharing = static_cast<uint32_t>(lesser(chunks, kChunk));
    const int64_t least = kChunk + spare / sharing;
    const int64_t longer = spare % sharing;
    return {{terms.first + chunk * least + lesser(chunk, longer), least + (chunk < longer ? 1 : 0)},
            ceil_div(terms.first, kChunk) + chunk,
            true};
  }
};

// Calls `run` with each pass in turn. With no workspace this only measures one.
template <class Run>
void for_each_pass(Reduction pass, WorkspaceCutter& workspace, Run run) {
  const int64_t pitch = round_up<int64_t>(pass.width, 4);
  const bool has_work = pass.level.sequences > 0 && pass.width > 0;
  for (int64_t terms = pass.level.children, longest = terms;; longest /= kChunk) {
    const int64_t slots = has_work && longest >= 2 * kChunk ? ceil_div(terms, kChunk) : 0;
    if (pass.depth == 0) pass.owners = workspace.take<int32_t>(slots);
    char* const sums = reinterpret_cast<char*>(workspace.take<float>(slots * pitch));
    pass.next = {{sums, {4 * pitch, 4}, DType::float32}, workspace.take<int64_t>(slots), slots};
    run(pass);
    if (slots == 0) return;

    ++pass.depth;
    pass.table = pass.next.sums;
    pass.table_rows = terms = slots;
    pass.counts = pass.is_mean ? pass.next.counts : nullptr;
    pass.ids = pass.weights = {};
    pass.scales = {};
  }
}

// embedding_bag_backward: for each id, its row times its bag's gradient.
struct WeightGradient : Bags {
  View<2> grad;
  View<1> out;
};

// reduction_cpu.cpp
template <cpu::Isa isa>
void reduce_on_cpu(const Reduction& pass);
template <cpu::Isa isa>
void weight_gradient_on_cpu(const WeightGradient& plan);

// reduction.cu
void launch_reduction(const Reduction& pass, const runtime::Stream& stream, FaultSink faults);
void launch_weight_gradient(const WeightGradient& plan, const runtime::Stream& stream,
                            FaultSink faults);

}  // namespace seamops::jagged
