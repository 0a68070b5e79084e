#pragma once

#include <deepshard/launcher/train/job.h>

namespace deepshard::launcher {

/// Returns a description such as "samples of 128 tokens".
std::string describe_samples(const Job& job);

/// Prints the lines with which a run starts: its model, data, ranks and batch.
void print_run_summary(const Job& job, const TrainArguments& arguments, bool resumes,
                       Progress& progress);

}  // namespace deepshard::launcher
