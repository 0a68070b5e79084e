#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace deepshard::torch_ext {

/// Those of the CPU and of `devices`, each once.
std::vector<at::Generator> default_generators(std::span<const at::Device> devices);

/// A generator's state, as bytes on the CPU.
at::Tensor state_of(at::Generator generator);
void set_state(at::Generator generator, const at::Tensor& state);

/// Puts some generators back as they were when it was made.
class GeneratorGuard {
 public:
  explicit GeneratorGuard(std::span<const at::Generator> generators);
  ~GeneratorGuard();
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

/// Seeds those of the CPU and of `where`, each differently.
void seed_generators(uint64_t seed, at::Device where);

/// The same on every platform.
uint64_t seed_for(uint64_t seed, std::string_view name);

/// While one lives, those generators draw from `seed`. Then they go on as before.
class ForkRngGuard {
 public:
  ForkRngGuard(uint64_t seed, at::Device where) : guard_(default_generators({&where, 1})) {
    seed_generators(seed, where);
  }

 private:
  GeneratorGuard guard_;
};

}  // namespace deepshard::torch_ext
