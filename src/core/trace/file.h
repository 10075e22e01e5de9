// Where traces go. Every function here may be called from any thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "core/trace/safetensors.h"

namespace seamops::trace {

// One process's trace, and its share of saved tensors.
class File {
 public:
  File(std::string pattern, int64_t data_bytes);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  // Each line is one write to a file in append mode. So lines do not interleave, even from several
  // processes, and none waits in a buffer for a crash to lose it.
  void write_line(std::string line);

  bool saves_data() const { return data_left_ > 0; }

  // Takes room for one tensor, unless it is too large or there is too little left.
  bool reserve_data(int64_t bytes);

  // Returns the new file's path, from the trace's folder.
  std::string write_data(const Safetensors& tensors);

  // Tracing never fails a call. The first failure is printed, and kept for `stop`.
  void note_failure(const std::string& what) noexcept;

 private:
  friend std::shared_ptr<File> current();
  friend void stop();

  const std::string pattern_;
  const int64_t data_bytes_;
  const int process_;
  std::string path_;
  int descriptor_;
  std::atomic<int64_t> data_left_;
  std::atomic<int64_t> data_files_ = 0;
  std::string failure_;
};

extern std::atomic<bool> may_be_on;

// All that a call pays while nothing is traced.
inline bool is_on() { return may_be_on.load(std::memory_order_relaxed); }

// The latest trace that was started, or else the environment's, or else null.
std::shared_ptr<File> current();

void start(const char* pattern, int64_t data_bytes);
void stop();

}  // namespace seamops::trace
