"""Hold the command's fine-tuning to Transformers and PEFT: on each family, and on the real SmolLM2."""

import json
import os
import tempfile
from pathlib import Path

import numpy
from check import our_logits, relative_error, require, run
from huggingface_hub import snapshot_download
from peft import PeftModel
from plain import CONFIG, chat_example, fine_tune_on, logits_of
from record_fine_tuning import FAST, conversations
from small_models import FAMILIES, load, random_examples, save_family, with_adapter
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_prepared(folder, examples):
    folder.mkdir()
    numpy.save(folder / "tokens.npy", [token for ids, _ in examples for token in ids])
    numpy.save(folder / "labels.npy", [label for _, labels in examples for label in labels])
    numpy.save(folder / "offsets.npy", numpy.cumsum([0] + [len(ids) for ids, _ in examples]))
    (folder / "prepared.json").write_text('{"version": 1}')
    return folder


def require_same_losses(what, expected, config, scratch, *flags):
    """Trains on 2 ranks, and returns the run's folder."""
    output = Path(tempfile.mkdtemp(dir=scratch))
    (output / "ds_config.json").write_text(json.dumps(config))
    run(
        "mpirun", "--oversubscribe", "-np", 2, "deepshard", "train", "--config", output / "ds_config.json",
        "--epochs", 1, "--no-shuffle", "--metrics", output / "metrics", "--output", output / "run", *flags,
    )  # fmt: skip
    rows = [json.loads(line) for line in (output / "metrics").read_text().splitlines()]
    errors = [abs(a["loss"] - b["loss"]) for a, b in zip(rows, expected, strict=True)]
    require(f"{len(rows)} losses, {what}", max(errors), 1e-4)
    return output / "run"


def check_export(run_folder, tuned, probe, scratch):
    """Returns the logits of the export in Transformers."""
    folder = run_folder.with_name("export")
    run("deepshard", "export", run_folder, folder)
    _, news = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    require("complaints about the export", sum(map(len, news.values())), 0)
    theirs = logits_of(load(folder), probe)
    require("its logits in both libraries", relative_error(our_logits(folder, probe, scratch), theirs), 1e-4)
    require("its logits against plain tuning", relative_error(theirs, logits_of(tuned, probe)), 1e-3)
    return theirs


def check_lora_exports(run_folder, base, tuned, probe, scratch):
    merged = check_export(run_folder, tuned, probe, scratch)
    run("deepshard", "export", run_folder, run_folder.with_name("adapter"), "--adapter")
    reloaded = PeftModel.from_pretrained(load(base), run_folder.with_name("adapter"))
    require("the adapter in PEFT against the merge", relative_error(logits_of(reloaded, probe), merged), 1e-4)


def check_family(name, scratch):
    folder = scratch / "model"
    save_family(name, folder)
    examples = random_examples(20)
    probe = max((ids for ids, _ in examples), key=len)
    model = load(folder)
    require("logits", (our_logits(folder, probe, scratch) - logits_of(model, probe)).abs().max().item(), 1e-4)
    flags = ("--model", folder, "--data", write_prepared(scratch / "data", examples))
    output = require_same_losses("stage 3", fine_tune_on(model, examples, FAST), FAST, scratch, *flags)
    check_export(output, model, probe, scratch)
    given, kept = (json.loads((f / "config.json").read_text()) for f in (folder, output.with_name("export")))
    require("the export's config differs", kept != given | {"dtype": "float32"}, 0)

    adapted = with_adapter(load(folder), scratch / "adapter")
    flags += ("--adapter", scratch / "adapter", "--set", "tensor_parallel.autotp_size=2")
    expected = fine_tune_on(adapted, examples, FAST)
    output = require_same_losses("LoRA, tensor-parallel", expected, FAST, scratch, *flags)
    check_lora_exports(output, folder, adapted, probe, scratch)


def check_smollm(scratch):
    base = snapshot_download(SMOL, allow_patterns=["config.json", "model.safetensors"])
    records = conversations(10 * CONFIG["train_batch_size"], 0)
    (scratch / "train.jsonl").write_text("".join(json.dumps({"messages": m}) + "\n" for m in records))
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    examples = [chat_example(tokenizer, messages) for messages in records]
    for uses_lora in (False, True):
        model = with_adapter(load(base), scratch / "adapter", rank=8) if uses_lora else load(base)
        expected = fine_tune_on(model, examples, CONFIG)
        for stage, packing in ((2, "--packing"), (2, "--no-packing"), (3, "--no-packing"), (3, "--packing")):
            flags = ["--model", SMOL, "--data", scratch / "train.jsonl", packing]
            flags += [f"--set=zero_optimization.stage={stage}"] + [
                "--adapter",
                scratch / "adapter",
            ] * uses_lora
            what = f"{'LoRA' if uses_lora else 'full'}, stage {stage}, {packing}"
            output = require_same_losses(what, expected, CONFIG, scratch, *flags)
        if uses_lora:
            require("MB of the checkpoint", sum(map(os.path.getsize, output.glob("*/*"))) / 1e6, 50)
            check_lora_exports(output, base, model, examples[0][0], scratch)
        else:
            check_export(output, model, examples[0][0], scratch)


def main():
    for name in [*FAMILIES, SMOL]:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            check_smollm(Path(scratch)) if name == SMOL else check_family(name, Path(scratch))


if __name__ == "__main__":
    main()
