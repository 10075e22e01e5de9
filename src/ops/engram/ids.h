// A tensor of ids into a table, of any shape.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/flat_rows.h"

namespace seamops::engram {

// Every operator that takes ids has this as its first rule.
inline constexpr int32_t kIdPastTable = 0;
inline constexpr const char* kIdRuleText = "a row of the table, below ";

struct Ids {
  int64_t count = 0;
  int64_t rows = 0;  // of the table
  FlatRows values;

  SEAMOPS_INLINE int64_t operator[](int64_t i) const { return values[i].index_at(); }
  SEAMOPS_INLINE bool is_row(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(rows);
  }
  SEAMOPS_INLINE Fault fault_of(int64_t i, int64_t id) const {
    return id >= rows ? Fault{kIdPastTable, i, id, rows} : Fault{};
  }
};

}  // namespace seamops::engram
