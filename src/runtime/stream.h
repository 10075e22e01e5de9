// A GPU's stream, which someone else owns.
#pragma once

namespace seamops::runtime {

struct Stream {
  int device = 0;
  void* handle = nullptr;  // null is the default stream

  // Whether work put on it now goes into a graph.
  bool is_capturing() const;
};

}  // namespace seamops::runtime
