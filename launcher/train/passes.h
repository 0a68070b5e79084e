#pragma once

#include <deepshard/data/sample_order.h>
#include <deepshard/launcher/train/job.h>

// Feeds a job's samples to its engine, whether the model is one module or a pipeline. All are
// collective.
namespace deepshard::launcher {

StepResult train_one_update(Job& job, const data::SampleOrder& order, bool verified);

/// The mean loss of the held-out samples.
double evaluate(Job& job);
/// Whether that of one sample is finite. It draws no random number.
bool gives_finite_loss(Job& job, int64_t sample);

/// Not collective.
MicroBatch micro_batch_of(Plugin& plugin, std::span<const int64_t> samples);

}  // namespace deepshard::launcher
