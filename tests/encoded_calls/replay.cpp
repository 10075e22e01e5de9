// Runs the calls that come on standard input, each after its length as a uint64. It answers with
// the error, which is empty for a success, and then each block of memory, all after their lengths.
#include <iostream>
#include <string_view>

#include "call.h"

namespace {

void send(const void* data, uint64_t size) {
  std::cout.write(reinterpret_cast<const char*>(&size), sizeof size);
  std::cout.write(static_cast<const char*>(data), static_cast<std::streamsize>(size));
}

}  // namespace

int main() {
  for (uint64_t size = 0; std::cin.read(reinterpret_cast<char*>(&size), sizeof size);) {
    seamops::encoded::Bytes bytes(size);
    std::cin.read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(size));
    seamops::encoded::Call call(bytes, int64_t{1} << 32);
    std::string_view error = "call.cpp does not list this operator";
    if (call.is_known()) error = call.run() == SEAMOPS_OK ? "" : seamops_last_error();
    send(error.data(), error.size());
    for (const auto& [index, block] : call.blocks()) send(block.bytes.data(), block.bytes.size());
    std::cout.flush();
  }
}
