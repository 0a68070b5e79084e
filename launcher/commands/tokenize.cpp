#include <deepshard/common/fail.h>
#include <deepshard/data/corpus.h>
#include <deepshard/models/model_source.h>

namespace deepshard::launcher {

int tokenize(const TokenizeArguments& arguments) {
  const std::filesystem::path output = arguments.output;
  if (arguments.data.file.empty()) fail("--data is required");
  if (output.extension() != ".npy" && output.extension() != ".bin")
    fail("--output is {}, but must end in .npy or .bin", arguments.output);
  if (std::filesystem::exists(output)) fail("{} exists; name another file", arguments.output);
  const data::Corpus corpus(
      arguments.data,
      models::ModelSource(arguments.model, models::ModelSource::Weights::random).architecture(),
      arguments.data.byte_tokens
          ? data::TokenizerFiles()
          : data::TokenizerFiles::find(arguments.model, arguments.data.tokenizer));
  if (corpus.takes_bytes() && !arguments.data.byte_tokens &&
      models::ModelSource(arguments.model).has_weights())
    corpus.refuse_unasked_bytes(arguments.model);
  const int64_t count = corpus.write(output);
  fmt::print("wrote {} tokens to {}{}\n", count, arguments.output,
             corpus.takes_bytes() ? "; without a tokenizer, they are the text's bytes" : "");
  return 0;
}

}  // namespace deepshard::launcher
