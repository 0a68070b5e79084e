#pragma once

#include <deepshard/kernels/elements.h>

#include <type_traits>

namespace deepshard::kernels {

enum class Rule : uint8_t { sgd, momentum, adam, adagrad, lion, lamb_measure, lamb_apply };

/// An optimizer's hyperparams for one parameter and one step, folded into plain factors.
template <class Scalar>
struct Coefficients {
  Scalar gradient_scale = 1;  ///< averaging and clipping
  Scalar l2 = 0;              ///< decay that joins the gradient (LAMB: the direction)
  Scalar keep = 1;            ///< decoupled decay: the share of the parameter that stays
  Scalar rate = 0;            ///< the learning rate
  Scalar beta1 = 0;           ///< first = beta1 * first + gain1 * g
  Scalar gain1 = 1;
  Scalar beta2 = 0;
  Scalar gain2 = 1;
  Scalar root_scale = 1;  ///< bias correction of the second moment's root
  Scalar eps = 0;
  Scalar eps_inside = 0;
  bool nesterov = false;
};

/// This is the one definition of every optimizer's arithmetic. `Math::Value` is one element in the
/// kernels, and a tensor elsewhere. Rule::lamb_measure leaves `w` alone, and returns its direction
/// in `g`.
template <Rule R, class Math, class Scalar, class Value = typename Math::Value>
DEEPSHARD_ELEMENTWISE void apply_rule(const Coefficients<Scalar>& c, Value& w, Value& g,
                                      Value& first, Value& second) {
  constexpr bool kLamb = R == Rule::lamb_measure || R == Rule::lamb_apply;
  g = g * c.gradient_scale;
  if (!kLamb && c.l2 != 0) g = g + w * c.l2;

  if constexpr (R == Rule::sgd) {
    w = w - g * c.rate;
  } else if constexpr (R == Rule::momentum) {
    first = first * c.beta1 + g * c.gain1;
    w = w - (c.nesterov ? g + first * c.beta1 : first) * c.rate;
  } else if constexpr (R == Rule::adagrad) {
    first = first + g * g;
    w = w - g / (Math::sqrt(first) + c.eps) * c.rate;
  } else if constexpr (R == Rule::lion) {
    w = w * c.keep - Math::sign(first * c.beta1 + g * c.gain1) * c.rate;
    first = first * c.beta2 + g * c.gain2;
  } else {
    if constexpr (R != Rule::lamb_apply) {
      first = first * c.beta1 + g * c.gain1;
      second = second * c.beta2 + g * c.gain2 * g;
    }
    if constexpr (kLamb) {
      g = first / (Math::sqrt(second + c.eps_inside) + c.eps) + w * c.l2;
      if constexpr (R == Rule::lamb_apply) w = w - g * c.rate;
    } else {
      w = w * c.keep - first / (Math::sqrt(second) * c.root_scale + c.eps) * c.rate;
    }
  }
}

/// This is how many state tensors each rule keeps per parameter.
template <Rule R>
inline constexpr int kMoments = R == Rule::sgd                                                 ? 0
                                : R == Rule::momentum || R == Rule::adagrad || R == Rule::lion ? 1
                                                                                               : 2;

/// The arrays of an update. With fp32 parameters, `master` points to them, and `weights` is not
/// used.
template <class Weight, class Gradient>
struct UpdateArrays {
  float* master;
  Weight* weights;
  const Gradient* gradient;
  float* first;
  float* second;
};

/// Loads, updates, casts and stores element `i`. For Rule::lamb_measure, returns its direction.
template <Rule R, class Weight, class Gradient>
DEEPSHARD_ELEMENTWISE float update_element(const Coefficients<float>& coefficients,
                                           const UpdateArrays<Weight, Gradient>& at, int64_t i) {
  constexpr bool kMixed = !std::is_same_v<Weight, float>;
  float w = at.master[i];
  // See "Edited parameters" in optimizer.h.
  if constexpr (kMixed) {
    const float stored = widen(at.weights[i]);
    w = widen(narrow<Weight>(w)) == stored ? w : stored;
  }
  float g = widen(at.gradient[i]);
  float m = kMoments<R> > 0 ? at.first[i] : 0;
  float v = kMoments<R> > 1 ? at.second[i] : 0;
  apply_rule<R, FloatMath>(coefficients, w, g, m, v);
  at.master[i] = w;
  if constexpr (kMixed) at.weights[i] = narrow<Weight>(w);
  if constexpr (kMoments<R> > 0) at.first[i] = m;
  if constexpr (kMoments<R> > 1) at.second[i] = v;
  return g;
}

/// Calls `visit.operator()<R>()` for the R that equals `rule`.
template <class Visitor>
[[gnu::always_inline]] inline auto with_rule(Rule rule, const Visitor& visit) {
  switch (rule) {
    case Rule::sgd:
      return visit.template operator()<Rule::sgd>();
    case Rule::momentum:
      return visit.template operator()<Rule::momentum>();
    case Rule::adagrad:
      return visit.template operator()<Rule::adagrad>();
    case Rule::lion:
      return visit.template operator()<Rule::lion>();
    case Rule::lamb_measure:
      return visit.template operator()<Rule::lamb_measure>();
    case Rule::lamb_apply:
      return visit.template operator()<Rule::lamb_apply>();
    case Rule::adam:
      break;
  }
  return visit.template operator()<Rule::adam>();
}

/// Sums of squares, for LAMB's trust ratio.
struct LambSquares {
  double weight;
  double direction;
};

/// What the host knows of an optimizer step before its gradient has been measured.
struct ClipOptions {
  double unit;   ///< undoes the loss scale
  double share;  ///< 1 over the count of items, or 0 if there are none
  double divisor;
  double clip_limit;  ///< 0 for none
  bool skips_overflow;
};

/// Says whether an optimizer step is applied, and how its gradient is scaled. All the fields are
/// doubles, so that a tensor can hold it.
struct StepDecision {
  double norm;
  double gradient_scale;  ///< unscales, averages and clips
  double applies;
};

/// Computes the gradient's norm and clipping from the sum of its squares. The step is skipped if it
/// has no items, if `faults` is not 0, or on an overflow with `skips_overflow`.
DEEPSHARD_ELEMENTWISE StepDecision decide_step(const ClipOptions& rule, double squares,
                                               double faults) {
  const double norm = ::sqrt(squares) * rule.unit * rule.share;
  const double ratio = rule.clip_limit / (norm + 1e-6);
  const double clip = rule.clip_limit > 0 && ratio < 1 ? ratio : 1;
  const bool overflow = !(norm < INFINITY);
  const bool applies = rule.share != 0 && faults == 0 && !(rule.skips_overflow && overflow);
  return {norm, clip / rule.divisor, applies ? 1.0 : 0.0};
}

}  // namespace deepshard::kernels
