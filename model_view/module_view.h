#pragma once

#include <deepshard/model_view/model_view.h>

#include <span>

namespace deepshard {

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

/// The roots must outlive the result.
std::shared_ptr<const TrainModes> modes_of(std::span<torch::nn::Module* const> roots);

}  // namespace deepshard
