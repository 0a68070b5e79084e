#pragma once

#include <deepshard/activation/arguments.h>
#include <deepshard/common/api.h>

namespace deepshard {

class Coupling;

// The contents of this namespace are not for direct use.
namespace reversible {

/// Pairs a module with a function that calls it.
struct Call {
  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const at::Tensor&)> run;
};

template <activation::ModuleHandle Handle>
Call forward_of(Handle handle) {
  Call call{{}, [handle](const at::Tensor& x) mutable -> at::Tensor { return handle->forward(x); }};
  if constexpr (requires { handle.ptr(); }) {
    call.module = handle.ptr();
  } else {
    call.module = handle;
  }
  return call;
}

struct Block {
  Call forward;
  std::function<at::Tensor(const at::Tensor&)> inverse;
  bool is_coupling;  ///< it is a Coupling that does not override `forward`
};

template <activation::ModuleHandle Handle>
Block block_of(Handle handle) {
  using Module = std::remove_cvref_t<decltype(*handle)>;
  constexpr bool kIsCoupling = requires {
    requires std::is_same_v<decltype(&Module::forward),
                            at::Tensor (Coupling::*)(const at::Tensor&)>;
  };
  return {forward_of(handle),
          [handle](const at::Tensor& y) mutable -> at::Tensor { return handle->inverse(y); },
          kIsCoupling};
}

enum class CouplingFn { add, scale_by_exp, scale_by_sigmoid };

class ReversibleContext;

DEEPSHARD_API double round_trip_error(const Block& block, const at::Tensor& input);

}  // namespace reversible

/// Splits its input into the halves x1 and x2, changes x1 by F(x2), and then changes x2 by G of the
/// new x1. F and G are modules that take and return a tensor, passed as holders or shared pointers.
/// They get their argument in the input's type, and must not edit it. The halves are kept in at
/// least fp32.
class DEEPSHARD_API Coupling : public torch::nn::Module {
 public:
  /// Outside a ReversibleSequence, a coupling keeps its activations like any other module.
  at::Tensor forward(const at::Tensor& input);
  /// Reconstructs the input. That is correct only if F and G give the same results again, as in
  /// eval mode.
  at::Tensor inverse(const at::Tensor& output);

 protected:
  Coupling(std::string name, reversible::Call f, reversible::Call g,
           reversible::CouplingFn coupling_fn, int64_t dim);

 private:
  friend class reversible::ReversibleContext;

  std::array<reversible::Call, 2> branches_;
  reversible::CouplingFn coupling_fn_;
  int64_t dim_;
};

/// Computes y1 = x1 + F(x2) and y2 = x2 + G(y1), with the halves taken along `dim`.
class DEEPSHARD_API AdditiveCoupling : public Coupling {
 public:
  template <class F, class G>
  AdditiveCoupling(F f, G g, int64_t dim = 1)
      : Coupling("AdditiveCoupling", reversible::forward_of(std::move(f)),
                 reversible::forward_of(std::move(g)), reversible::CouplingFn::add, dim) {}
};

struct AffineOptions {
  int64_t dim = 1;
  bool sigmoid = false;  ///< s is sigmoid(h + 2) rather than exp(h)
};

/// Computes y1 = s x1 + t, where F(x2) is twice as wide as x1, and has the halves h and t. The
/// scale s is a function of h. G gives y2 in the same way.
class DEEPSHARD_API AffineCoupling : public Coupling {
 public:
  template <class F, class G>
  AffineCoupling(F f, G g, AffineOptions options = {})
      : Coupling("AffineCoupling", reversible::forward_of(std::move(f)),
                 reversible::forward_of(std::move(g)),
                 options.sigmoid ? reversible::CouplingFn::scale_by_sigmoid
                                 : reversible::CouplingFn::scale_by_exp,
                 options.dim) {}
};

struct ReversibleOptions {
  /// The input of every k-th block, from the first, is kept, which bounds the drift (the
  /// reconstruction error). 0 keeps none.
  int64_t keep_every = 0;
  /// Backward throws Error if the drift exceeds this. The default is 0.001, or 0.1 if a block
  /// computes in fewer than 32 bits, as a GPU may.
  std::optional<double> max_drift{};
};

/// Runs blocks in turn, and keeps only the last one's output for backward, which reconstructs each
/// block's input from its output. Random draws are repeated, and running statistics are updated
/// once.
class DEEPSHARD_API ReversibleSequence : public torch::nn::Module {
 public:
  explicit ReversibleSequence(ReversibleOptions options = {});

  /// Adds a coupling, or any module whose `forward` and `inverse` take one tensor. The block is
  /// registered under its index.
  template <activation::ModuleHandle Handle>
  void push_back(Handle block) {
    append(reversible::block_of(std::move(block)));
  }

  /// Runs the blocks. The input stays valid.
  at::Tensor forward(const at::Tensor& input);
  /// Reconstructs the input. That is correct only if the blocks give the same results again, as in
  /// eval mode.
  at::Tensor inverse(const at::Tensor& output);

  /// Returns the largest relative error of an input that the last backward pass reconstructed,
  /// estimated from a sample of its elements.
  double drift() const;

 private:
  friend class reversible::ReversibleContext;

  void append(reversible::Block block);

  ReversibleOptions options_;
  std::vector<reversible::Block> blocks_;
  std::shared_ptr<at::Tensor> drift_ = std::make_shared<at::Tensor>();
};

/// Returns the relative error of `inverse(forward(input))` in eval mode. It has no side effects.
template <activation::ModuleHandle Handle>
double round_trip_error(Handle module, const at::Tensor& input) {
  return reversible::round_trip_error(reversible::block_of(std::move(module)), input);
}

}  // namespace deepshard
