#pragma once

#include <deepshard/launcher/train/job.h>

namespace deepshard::launcher {

/// Such as "samples of 128 tokens".
std::string describe_samples(const Job& job);

/// The lines with which a run starts: its model, data, ranks and batch.
void announce(const Job& job, const TrainArguments& arguments, bool resumes, Progress& progress);

}  // namespace deepshard::launcher
