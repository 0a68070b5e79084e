#include <deepshard/common/fail.h>
#include <deepshard/data/corpus.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/models/model_source.h>

namespace deepshard::launcher {

int tokenize(const TokenizeArguments& arguments) {
  const std::filesystem::path output = arguments.output;
  if (arguments.data.files.empty()) fail("--data is required");
  if (output.extension() != ".npy" && output.extension() != ".bin")
    fail("--output is {}, but must end in .npy or .bin", arguments.output);
  if (std::filesystem::exists(output)) fail("{} exists; name another file", arguments.output);
  Progress progress(ProgressStyle::automatic);
  PythonProcess python(progress);
  const std::string model = locate_model(arguments.model, ModelPart::tokenizer, python);
  const data::Corpus corpus(
      arguments.data,
      models::ModelSource(model, models::ModelSource::Weights::random).architecture(),
      tokenizer_files(model, arguments.data));
  if (corpus.takes_bytes() && !arguments.data.byte_tokens &&
      models::ModelSource(model).has_weights())
    corpus.refuse_unasked_bytes(arguments.model);
  const int64_t count = corpus.write(output);
  fmt::print("wrote {} tokens to {}{}\n", count, arguments.output,
             corpus.takes_bytes() ? "; without a tokenizer, they are the text's bytes" : "");
  return 0;
}

}  // namespace deepshard::launcher
