#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <vector>

namespace deepshard::torch_ext {

/// Returns the default generators of the CPU and of `devices`, each once.
std::vector<at::Generator> default_generators(std::span<const at::Device> devices);

/// Returns a generator's state, as bytes on the CPU.
at::Tensor state_of(at::Generator generator);
void set_state(at::Generator generator, const at::Tensor& state);

/// Lets `advance` edit a CPU generator's Mersenne Twister: its 624 words, and how many are used up.
void edit_twister(const at::Generator& generator,
                  c10::function_ref<void(std::span<uint32_t> words, int64_t& used)> advance);

/// Saves the states of some generators, and restores them when it is destroyed.
class GeneratorGuard {
 public:
  explicit GeneratorGuard(std::span<const at::Generator> generators);
  ~GeneratorGuard();
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

/// Seeds the default generators of the CPU and of `where`, each differently.
void seed_generators(uint64_t seed, at::Device where);

/// Derives a seed from `seed` and `name`. The result is the same on every platform.
uint64_t seed_for(uint64_t seed, std::string_view name);

/// Seeds the default generators of the CPU and of `where` while it lives, and then restores their
/// states, like `torch.random.fork_rng`.
class ForkRngGuard {
 public:
  ForkRngGuard(uint64_t seed, at::Device where) : guard_(default_generators({&where, 1})) {
    seed_generators(seed, where);
  }

 private:
  GeneratorGuard guard_;
};

}  // namespace deepshard::torch_ext
