// deepshard_continue_run CONFIG MODEL TEXT CHECKPOINT STEPS resumes a run on byte tokens in one
// process, and prints the gradient norm of each further step.
#include <ATen/ops/tensor.h>
#include <deepshard/deepshard.h>
#include <deepshard/language_model.h>

#include <fstream>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 6)
    throw std::invalid_argument("Usage: deepshard_continue_run CONFIG MODEL TEXT CHECKPOINT STEPS");
  const auto model = deepshard::models::load(argv[2]);
  deepshard::Engine engine(model, argv[1]);
  std::ifstream text(argv[3]);
  const std::vector<int64_t> bytes(std::istreambuf_iterator<char>(text), {});
  const int64_t length = model->positions();
  const auto batches =
      at::tensor(bytes).unfold(0, length + 1, length).split(engine.config().batch.global);
  const auto loss_of = [&](const at::Tensor& rows) {
    return model->loss(rows.slice(1, 0, length), rows.slice(1, 1));
  };
  for (int64_t step = engine.load(argv[4]).step; step < std::stoll(argv[5]); ++step) {
    engine.backward(engine.forward(loss_of, batches[step]));
    std::cout << engine.flush()->grad_norm << '\n';
  }
} catch (const std::exception& fault) {
  std::cerr << fault.what() << '\n';
  return 1;
}
