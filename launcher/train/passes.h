#pragma once

#include <deepshard/launcher/train/job.h>

// These functions feed a job's samples to its engine, whether the model is one module or a
// pipeline. All but `micro_batch_of` are collective.
namespace deepshard::launcher {

/// Takes an optimizer step with these samples, which all ranks pass.
StepResult train_one_step(Job& job, const Samples& samples, bool verified);

/// Returns the mean loss of the held-out samples, or for a language model of their trained tokens.
double evaluate(Job& job);
/// Returns whether the loss of one sample is finite. It draws no random number.
bool gives_finite_loss(Job& job, int64_t sample);

/// Reads the samples as a pipeline's micro-batch, whose target is the batch's last tensor.
MicroBatch micro_batch_of(Plugin& plugin, std::span<const int64_t> samples);

}  // namespace deepshard::launcher
