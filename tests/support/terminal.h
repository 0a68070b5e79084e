#pragma once

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <regex>
#include <string>
#include <utility>

namespace deepshard::testing {

/// A pseudo-terminal, from the side of the person who sits at it.
class Terminal {
 public:
  Terminal() {
    grantpt(master_);
    unlockpt(master_);
    setenv("TERM", "xterm", 1);
  }
  ~Terminal() { ::close(master_); }
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;

  std::string name() const { return ptsname(master_); }
  const std::string& shown() const { return shown_; }
  void close() { ::close(std::exchange(master_, -1)); }
  void press_ctrl_c() const { std::ignore = ::write(master_, "\x03", 1); }

  /// Returns false if the program has ended or fallen silent without showing that.
  bool await(const char* pattern) {
    constexpr int kPatience = 30'000;
    pollfd readable{master_, POLLIN, 0};
    while (!std::regex_search(shown_, std::regex(pattern))) {
      std::array<char, 4096> bytes{};
      const ssize_t count =
          poll(&readable, 1, kPatience) > 0 ? read(master_, bytes.data(), bytes.size()) : 0;
      if (count <= 0) return false;
      shown_.append(bytes.data(), count);
    }
    return true;
  }

 private:
  int master_ = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  std::string shown_;
};

}  // namespace deepshard::testing
