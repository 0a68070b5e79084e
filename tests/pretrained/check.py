"""Hold deepshard to Hugging Face's libraries on real models, which this downloads.

Run it as `./run test-pretrained [MODEL...]`, with names on the hub or folders.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from huggingface_hub import snapshot_download
from mixed_text import mixed_text
from plain import CONFIG, LENGTH, STEPS, fine_tune, logits_of
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXT = Path(__file__).parent.parent / "reference/text.txt"


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def require(what, error, limit):
    print(f"  {what}: {error:.3g} (at most {limit})", flush=True)
    if not error <= limit:
        sys.exit("failed")


def relative_error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def our_logits(folder, ids, scratch):
    run("deepshard_logits", folder, scratch / "logits", *ids)
    return torch.from_numpy(numpy.fromfile(scratch / "logits", numpy.float32)).view(len(ids), -1)


def without_dropout(source, folder):
    folder.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    config = json.loads((source / "config.json").read_text())
    config |= {key: 0.0 for key in config if key.endswith("_pdrop")}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(source, scratch):
    folder = without_dropout(source, scratch / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = mixed_text(1 << 20, 0)
    (scratch / "mixed.txt").write_bytes(text.encode())
    files = ("--data", scratch / "mixed.txt", "--output", scratch / "ids.npy")
    run("deepshard", "tokenize", "--model", folder, "--drop-unknown-bytes", *files)
    ours, theirs = numpy.load(scratch / "ids.npy").tolist(), tokenizer.encode(text).ids
    wrong = sum(a != b for a, b in zip(ours, theirs)) + abs(len(ours) - len(theirs))
    require(f"wrong token ids among {len(theirs)}", wrong, 0)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer.encode(TEXT.read_text()).ids
    probe = ids[:200][: model.config.max_position_embeddings]
    require("logits", relative_error(our_logits(folder, probe, scratch), logits_of(model, probe)), 1e-4)

    prompt = "The capital of France is"
    greedy = model.generate(torch.tensor([tokenizer.encode(prompt).ids]), do_sample=False, max_new_tokens=12)
    said = run("deepshard", "generate", folder, "--prompt", prompt, "--temperature=0", "--max-new-tokens=12")
    require(f"another greedy text than {said!r}", said != tokenizer.decode(greedy[0].tolist()) + "\n", 0)

    (scratch / "ds_config.json").write_text(json.dumps(CONFIG))
    run(
        "mpirun", "--oversubscribe", "-np", 2, "deepshard", "train", "--config", scratch / "ds_config.json",
        "--model", folder, "--data", TEXT, "--seq-len", LENGTH, "--steps", STEPS, "--no-shuffle",
        "--metrics", scratch / "metrics", "--output", scratch / "run",
    )  # fmt: skip
    rows = [json.loads(line) for line in (scratch / "metrics").read_text().splitlines()]
    expected = fine_tune(model, ids)
    errors = [abs(a["loss"] / b["loss"] - 1) for a, b in zip(rows, expected, strict=True)]
    require("losses of fine-tuning", max(errors), 1e-4)

    run("deepshard", "export", scratch / "run", scratch / "export")
    exported, news = AutoModelForCausalLM.from_pretrained(scratch / "export", output_loading_info=True)
    require("complaints about the export", sum(map(len, news.values())), 0)
    require("its tokenizer differs", AutoTokenizer.from_pretrained(scratch / "export")(text[:999]).input_ids
            != AutoTokenizer.from_pretrained(folder)(text[:999]).input_ids, 0)  # fmt: skip
    theirs = logits_of(exported, probe)
    require("its logits", relative_error(our_logits(scratch / "export", probe, scratch), theirs), 1e-4)
    tuned = logits_of(model, probe)
    require("its logits against Transformers' own tuning", relative_error(theirs, tuned), 1e-3)


def main():
    for name in sys.argv[1:] or MODELS:
        print(name, flush=True)
        files = ["config.json", "tokenizer*.json", "special_tokens_map.json", "model*.safetensors*"]
        source = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files)
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(source), Path(scratch))


if __name__ == "__main__":
    main()
