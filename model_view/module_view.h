#pragma once

#include <deepshard/model_view/model_view.h>

#include <span>

namespace deepshard {

/// The ModelView of a `torch::nn::Module`.
class ModuleView final : public ModelView {
 public:
  /// `path` is put before every name.
  explicit ModuleView(std::shared_ptr<torch::nn::Module> root, std::string path = {})
      : root_(std::move(root)), path_(std::move(path)) {}

  std::vector<Module> modules() const override;
  std::shared_ptr<const TrainModes> modes() const override;
  std::shared_ptr<torch::nn::Module> torch_module() const override { return root_; }

 private:
  std::shared_ptr<torch::nn::Module> root_;
  std::string path_;
};

/// Returns a snapshot of the modes of `roots` and their descendants. The roots must outlive it.
std::shared_ptr<const TrainModes> modes_of(std::span<torch::nn::Module* const> roots);

}  // namespace deepshard
