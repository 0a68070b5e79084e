#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/common/fail.h>
#include <deepshard/data/prepared_data.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/models/model_source.h>
#include <fmt/ranges.h>

namespace deepshard::launcher {

int prepare(const PrepareArguments& arguments) {
  if (const auto launch = comm::detect_launch(); launch && launch->size > 1)
    fail("prepare needs only one process; start it without mpirun");
  const bool has_data = !arguments.data.files.empty();
  if (!has_data && !arguments.output.empty()) fail("--output is for the data; pass --data");
  Progress progress(arguments.progress);
  PythonProcess python(progress);
  const std::string folder =
      locate_model(arguments.model, has_data ? ModelPart::tokenizer : ModelPart::weights, python);
  const models::ModelSource source(folder, models::ModelSource::Weights::random);
  if (!has_data) {
    progress.print(fmt::format("{} is in {}", arguments.model, folder));
    return 0;
  }
  const data::PreparedData prepared(prepare_data(arguments.data, source.architecture(),
                                                 tokenizer_files(folder, arguments.data),
                                                 arguments.output, python));
  for (const std::string& line :
       prepared.summary(fmt::format("{}", fmt::join(arguments.data.files, " "))))
    progress.print(line);
  progress.print(fmt::format("the longest example has {} tokens, and is at {}", prepared.longest(),
                             prepared.place_of_longest()));
  progress.print("prepared in " + prepared.folder().string());
  return 0;
}

}  // namespace deepshard::launcher
