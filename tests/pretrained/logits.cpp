// deepshard_logits FOLDER OUTPUT ID... writes a model's logits for one text, as raw floats.
#include <ATen/ops/tensor.h>
#include <deepshard/language_model.h>

#include <fstream>
#include <iostream>
#include <span>

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("Usage: deepshard_logits FOLDER OUTPUT ID...");
  std::vector<int64_t> ids;
  for (const char* id : std::span(argv, argc).subspan(3)) ids.push_back(std::stoll(id));
  const at::NoGradGuard no_grad;
  const auto model = deepshard::models::load(argv[1]);
  model->eval();
  const at::Tensor logits = model->logits(at::tensor(ids).unsqueeze(0)).contiguous();
  std::ofstream(argv[2], std::ios::binary)
      .write(static_cast<const char*>(logits.const_data_ptr()),
             static_cast<std::streamsize>(logits.nbytes()));
} catch (const std::exception& fault) {
  std::cerr << fault.what() << '\n';
  return 1;
}
