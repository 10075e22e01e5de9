// c10's errors, checks and warnings. An error has its place, but no backtrace.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <sstream>
#include <string>
#include <utility>

namespace c10 {
inline namespace seamops_compat {

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  static_cast<void>((out << ... << parts));
  return out.str();
}

struct SourceLocation {
  const char* function;
  const char* file;
  uint32_t line;
};

class Error : public std::exception {
 public:
  explicit Error(std::string message) : message_(std::move(message)), what_(message_) {}
  Error(SourceLocation place, std::string message)
      : message_(std::move(message)),
        what_(str(message_, "\nThrown by ", place.function, " at ", place.file, ':', place.line)) {}

  const std::string& msg() const { return message_; }
  const char* what() const noexcept override { return what_.c_str(); }
  const char* what_without_backtrace() const noexcept { return message_.c_str(); }

 private:
  std::string message_;
  std::string what_;
};

class IndexError : public Error {
  using Error::Error;
};

class ValueError : public Error {
  using Error::Error;
};

class TypeError : public Error {
  using Error::Error;
};

class NotImplementedError : public Error {
  using Error::Error;
};

class OutOfMemoryError : public Error {
  using Error::Error;
};

class AcceleratorError : public Error {
 public:
  AcceleratorError(SourceLocation place, int32_t code, const std::string& message)
      : Error(place, message), code_(code) {}

  int32_t get_error_code() const { return code_; }

 private:
  int32_t code_;
};

template <class... Parts>
std::string check_message(const char* condition, const Parts&... parts) {
  return sizeof...(parts) > 0 ? str(parts...)
                              : str("Expected ", condition, " to be true, but got false.");
}

}  // namespace seamops_compat
}  // namespace c10

#define C10_THROW_ERROR(type, message) throw ::c10::type({__func__, __FILE__, __LINE__}, message)

// These are statements with no need of a semicolon, as PyTorch's are: code relies on that.
#define TORCH_CHECK_WITH(type, condition, ...)                              \
  if (C10_UNLIKELY(!(condition))) {                                         \
    C10_THROW_ERROR(type, ::c10::check_message(#condition, ##__VA_ARGS__)); \
  }
#define TORCH_INTERNAL_ASSERT(condition, ...)                                               \
  TORCH_CHECK_WITH(Error, condition, #condition " INTERNAL ASSERT FAILED at " __FILE__ ":", \
                   __LINE__, ". ", ##__VA_ARGS__)
#define TORCH_WARN(...) (std::cerr << ::c10::str("Warning: ", __VA_ARGS__, '\n'));
#define TORCH_WARN_ONCE(...)                                                                    \
  {                                                                                             \
    [[maybe_unused]] static const bool warned = [&] { TORCH_WARN(__VA_ARGS__) return true; }(); \
  }

#define TORCH_CHECK(...) TORCH_CHECK_WITH(Error, __VA_ARGS__)
#define TORCH_CHECK_INDEX(...) TORCH_CHECK_WITH(IndexError, __VA_ARGS__)
#define TORCH_CHECK_VALUE(...) TORCH_CHECK_WITH(ValueError, __VA_ARGS__)
#define TORCH_CHECK_TYPE(...) TORCH_CHECK_WITH(TypeError, __VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(...) TORCH_CHECK_WITH(NotImplementedError, __VA_ARGS__)
#define AT_ASSERT(...) TORCH_INTERNAL_ASSERT(__VA_ARGS__)
#define AT_ASSERTM(...) TORCH_INTERNAL_ASSERT(__VA_ARGS__)
#define AT_ERROR(...) C10_THROW_ERROR(Error, ::c10::str(__VA_ARGS__))

#ifdef NDEBUG
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...) \
  if (false) {                                \
    TORCH_INTERNAL_ASSERT(__VA_ARGS__)        \
  }
#else
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...) TORCH_INTERNAL_ASSERT(__VA_ARGS__)
#endif
