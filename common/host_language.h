#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

// A binding to another language makes these settings once, before it creates a group or an engine.
namespace deepshard {

/// Messages name the calls of the C++ API. Each pair replaces one such name by the binding's own.
void set_api_names(std::vector<std::pair<std::string, std::string>> replacements);
std::string with_api_names(std::string message);

/// Any thread that waits for another rank, or for another thread, calls `check` every few
/// hundredths of a second. Once it returns true, the waits for other ranks fail.
void set_interrupt_check(bool (*check)());
bool is_interrupted();

/// Repeats `wait_briefly`, which takes a duration, until it returns true, and runs the interrupt
/// check in between. It is for a wait for a thread that itself ends when it is interrupted.
template <class Wait>
void wait_interruptibly(const Wait& wait_briefly) {
  while (!wait_briefly(std::chrono::milliseconds(50))) is_interrupted();
}

}  // namespace deepshard
