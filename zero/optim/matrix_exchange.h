#pragma once

#include <deepshard/zero/params/flat_params.h>

namespace deepshard::zero {

/// Brings each matrix of some buckets to one rank of the pipeline stage, however ZeRO and tensor or
/// expert parallelism have cut it. Each rank gets about the same amount of work.
class MatrixExchange {
 public:
  /// `buckets` are the same on all ranks, and `used` says which parameters to take.
  MatrixExchange(const FlatParams& params, std::span<const size_t> buckets,
                 const std::vector<bool>& used);

  /// Returns the new value of a matrix of that parameter.
  using Function = std::function<at::Tensor(const at::Tensor& matrix, size_t param)>;

  /// Collective. `owned` has each bucket's `owned` range. Each matrix in there is replaced by the
  /// function's result, which only one rank computes.
  void transform(const std::map<size_t, at::Tensor>& owned, const Function& function) const;

  /// Returns each rank's work, as the sum of its matrices' `orthogonalization_cost`.
  const std::vector<double>& loads() const { return loads_; }

 private:
  /// A matrix of a stack, or else a whole parameter.
  struct Task {
    size_t param;
    Range range;  ///< within the bucket
    int expert_rank;
    double cost;
    int worker = 0;
  };

  void add_tasks(size_t param);
  bool is_stack(size_t param) const;
  /// Returns the part of the task's range that a rank of the stage sends, or else receives.
  Range share_of(const Task& task, int rank, bool sends) const;
  at::Tensor compute(const Task& task, const at::Tensor& parts, const Function& function) const;

  const FlatParams& flat_;
  std::vector<Task> tasks_;
  std::vector<double> loads_;
};

}  // namespace deepshard::zero
