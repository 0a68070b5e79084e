#include <deepshard/launcher/flags.h>
#include <deepshard/launcher/ranks.h>

namespace deepshard::launcher {
namespace {

void add_sample_options(CLI::App& group, TrainArguments& to) {
  whole_number(group.add_option(
      "--seq-len,--max_length,--max_seq_length", to.seq_len,
      "The most tokens in a sample; by default, the longest example's, or up to 1024 for text"));
  group.add_flag("--drop-long-examples", to.drop_long_examples,
                 "Leave out the examples that are too long, instead of stopping");
  CLI::Option* packing =
      group
          .add_option_function<bool>(
              "--packing", [&to](bool packs) { (packs ? to.packing : to.no_packing) = true; },
              "Pack a micro-batch's examples into one row, which is the default; also makes each "
              "plain text an example")
          ->expected(0, 1)
          ->default_str("true")
          ->type_name("[BOOL]");
  group.add_flag("--no-packing", to.no_packing, "Give each example a padded row")
      ->excludes(packing);
  group.add_flag("--no-shuffle", to.no_shuffle, "Take samples in the file's order");
}

void add_evaluation_options(CLI::App& command, EvaluationArguments& to) {
  CLI::App& group = *command.add_option_group("Evaluation");
  CLI::Option* files = group
                           .add_option("--eval-data,--validation_file", to.files,
                                       "Held-out data, which is read as --data is")
                           ->check(not_empty());
  group
      .add_option("--eval-fraction", to.fraction,
                  "The fraction of the samples, taken from the end, to hold out and evaluate")
      ->check(real_number(1))
      ->check(below_one())
      ->excludes(files);
  whole_number(group.add_option("--eval-every,--eval_steps", to.every,
                                "Evaluate every N steps; by default, after each epoch"));
  group
      .add_option("--eval_strategy,--evaluation_strategy", to.strategy,
                  "As in the Trainer; with no, only the last step is evaluated")
      ->check(CLI::IsMember({"no", "steps", "epoch"}));
  switch_option(group, "--load-best,--load_best_model_at_end", to.load_best,
                "Make export and generate take the run's best checkpoint, not its newest");
}

void add_checkpoint_options(CLI::App& command, CheckpointArguments& to) {
  CLI::App& group = *command.add_option_group("Checkpoints");
  CLI::Option* output = group
                            .add_option("--output,--output_dir", to.output,
                                        "The run's folder; the last step is always saved")
                            ->check(not_empty());
  whole_number(group.add_option("--save-every,--save_steps", to.every,
                                "Also save a checkpoint every N steps"))
      ->needs(output);
  CLI::Option* minutes = group
                             .add_option("--save-minutes", to.minutes,
                                         "Also save a checkpoint every N minutes, and keep the "
                                         "last two of those; by default, 10; 0 is never")
                             ->check(real_number(1e6));
  group
      .add_flag("--no-save", to.never, "Without --output, make no folder for a long or stopped run")
      ->excludes(output)
      ->excludes(minutes);
  whole_number(group.add_option("--keep-last,--save_total_limit", to.keep_last,
                                "Keep only the run's last N checkpoints"))
      ->needs(output);
  CLI::Option* resume =
      group.add_flag("--resume", to.resume, "Resume from the newest checkpoint in --output")
          ->needs(output);
  CLI::Option* if_present =
      group
          .add_flag("--resume-if-present", to.resume_if_present,
                    "Like --resume, but start afresh if there is no checkpoint")
          ->needs(output)
          ->excludes(resume);
  group
      .add_option("--resume-from,--resume_from_checkpoint", to.resume_from,
                  "Resume from this checkpoint, or from the newest in this run's folder")
      ->check(not_empty())
      ->excludes(resume);
  group
      .add_flag("--overwrite,--overwrite_output_dir", to.overwrite,
                "Remove another run's checkpoints from --output, once this run has one")
      ->needs(output)
      ->excludes(resume)
      ->excludes(if_present);
  group.add_flag("--ignore-changes", to.ignore_changes,
                 "Resume although the data, their order or a plug-in's options differ");
}

}  // namespace

void add_train(CommandLine& cli, TrainArguments& to, char** argv) {
  CLI::App& command =
      cli.add("train", "Train a model, on several ranks with --ranks or under mpirun", [&to, argv] {
        return should_start_ranks(to.ranks) ? start_ranks(to.ranks, argv, !to.saves.never)
                                            : train(to);
      });
  to.is_given = [&command](const std::string& flag) { return command.count(flag) > 0; };
  // These flags are required unless the run resumes, because a checkpoint records them.
  command.final_callback([&to] {
    if (to.saves.resume_from == "True") {  // the Trainer's way to say --resume
      if (!to.saves.output) throw CLI::RequiresError("--resume_from_checkpoint True", "--output");
      to.saves.resume_from.reset();
      to.saves.resume = true;
    }
    if (to.saves.resume || to.saves.resume_from || to.saves.resume_if_present) return;
    for (const char* flag : {"--config", "--model"}) {
      if (!to.is_given(flag)) throw CLI::RequiredError(flag);
    }
    if (!to.flags.steps && !to.epochs) throw CLI::RequiredError("--epochs or --steps");
  });
  command.add_option("--config,--deepspeed_config,--deepspeed", to.config,
                     "A ds_config.json; - is standard input");
  command.add_option("--model,--model_name_or_path", to.model,
                     std::string(kModelHelp) + ", or a plug-in (.so)");
  command.add_flag("--from-scratch", to.from_scratch,
                   "Start from random weights, whatever the model's folder has");
  command.add_option("--model-option", to.model_options, "KEY=VALUE for a plug-in")
      ->allow_extra_args(false);
  CLI::App& data = add_data_options(command, to.data);
  add_record_options(data, to.data);
  add_sample_options(data, to);
  add_lora_options(command, to.lora);
  add_run_options(command, to);
  command
      .add_option("--epochs,--num_train_epochs", to.epochs,
                  "The number of passes over the data, instead of --steps")
      ->check(real_number(1e6))
      ->check(above_zero())
      ->excludes("--steps");
  whole_number(
      command.add_option("--ranks", to.ranks, "Start N ranks on this host, through mpirun"), 1,
      4096);
  whole_number(
      command.add_option("--seed", to.seed,
                         "The seed for initial weights, dropout and shuffling; by default, 0"),
      0, UINT32_MAX);
  whole_number(
      command.add_option("--verify", to.verify, "Compare the first N steps with plain training"),
      0);
  add_device_option(command, to.device);
  command.add_flag("--ignore-estimate", to.ignore_estimate,
                   "Train even if the memory estimate says that it cannot fit");
  command.add_option("--metrics", to.metrics, "Write a JSON line per step to this file");
  add_progress_option(command, to.progress);
  add_evaluation_options(command, to.eval);
  add_checkpoint_options(command, to.saves);
}

}  // namespace deepshard::launcher
