#include "core/dtype.h"

#include <ostream>
#include <vector>

namespace seamops {

std::ostream& operator<<(std::ostream& out, DType dtype) {
  if (!is_known(dtype)) return out << "code " << static_cast<int32_t>(dtype);
  return out << kDTypes[static_cast<size_t>(dtype)].name;
}

std::ostream& operator<<(std::ostream& out, DTypeSet set) {
  std::vector<DType> members;
  for (size_t code = 0; code < kDTypes.size(); ++code) {
    if (set.contains(static_cast<DType>(code))) members.push_back(static_cast<DType>(code));
  }
  for (size_t i = 0; i < members.size(); ++i) {
    if (i > 0) out << (i + 1 == members.size() ? " or " : ", ");
    out << members[i];
  }
  return out;
}

}  // namespace seamops
