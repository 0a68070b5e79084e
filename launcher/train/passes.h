#pragma once

#include <deepshard/launcher/train/job.h>

// These functions feed a job's samples to its engine, whether the model is one module or a
// pipeline. Those that take a job are collective.
namespace deepshard::launcher {

/// Returns whether several ranks divide the model or its samples.
inline bool is_divided(const Mesh& mesh) {
  return mesh.data().size() < mesh.world().size() || mesh.expert().size() > 1;
}

/// Takes an optimizer step with these samples, which all ranks pass.
StepResult train_one_step(Job& job, const Samples& samples, bool verified);

/// Returns the mean loss of the held-out samples, or for a language model of their trained tokens.
double evaluate(Job& job);
/// Returns whether the loss of one sample is finite. It draws no random number.
bool gives_finite_loss(Job& job, int64_t sample);

/// Reads the samples as a pipeline's micro-batch, whose target is the batch's last tensor.
MicroBatch micro_batch_of(Plugin& plugin, std::span<const int64_t> samples);

}  // namespace deepshard::launcher
