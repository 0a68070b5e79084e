"""Compares `deepshard prepare` with the tokenizers library alone, and its memory at two sizes of data.

Run it as `./run bench prepare`. The peer only encodes texts that are ready, and keeps nothing.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import HERE, execute, spread
from tokenizers import Tokenizer

PROSE = "".join(file.read_text() for file in sorted((HERE.parent / "docs").rglob("*.md"))).replace("<|", "")


def records(megabytes: int, turn_length: int, kind: str) -> Iterator[tuple[str, str]]:
    """Yields each record as a line of JSON, and as the text to encode."""
    draw = random.Random(0)

    def excerpt(length: int) -> str:
        start = draw.randrange(len(PROSE) - 2 * length)
        return "A " + PROSE[start : start + draw.randint(length // 5, 2 * length)]

    written = 0
    while written < megabytes * 1e6:
        turns = [("user", turn_length // 2), ("assistant", 3 * turn_length // 2)] * draw.randint(1, 3)
        turns.insert(0, ("system", 60))  # without one, the template would add its own
        messages = [{"role": role, "content": excerpt(length)} for role, length in turns]
        text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        line = json.dumps({"messages": messages} if kind == "messages" else {"text": text}) + "\n"
        written += len(line)
        yield line, text


def tokenizers_alone(model: str, texts: Iterator[str]) -> float:
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    seconds = 0.0
    while batch := [text for _, text in zip(range(1000), texts)]:
        start = time.perf_counter()
        tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        seconds += time.perf_counter() - start
    return seconds


def prepare(model: str, file: Path) -> tuple[float, float]:
    """Returns the seconds of the whole command, and the peak MiB of its Python process."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        start = time.perf_counter()
        command = ["deepshard", "prepare", f"--model={model}", f"--data={file}", f"--output={folder}"]
        job = execute(command, dict(os.environ), weigh=False)
        return time.perf_counter() - start, job.rank_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--turn-length", type=int, default=400, help="a typical message's characters")
    parser.add_argument("--kind", choices=["messages", "text"], default="messages")
    options = parser.parse_args()
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*config.json", "token*"]
    )
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        for file, size in ((small, options.megabytes // 10), (large, options.megabytes)):
            with file.open("w") as out:
                out.writelines(line for line, _ in records(size, options.turn_length, options.kind))
        print(f"a tenth of the data: {prepare(model, small)[1]:.0f} MiB", flush=True)
        ratios = []
        for _ in range(options.rounds):
            texts = (text for _, text in records(options.megabytes, options.turn_length, options.kind))
            theirs = tokenizers_alone(model, texts)
            ours, peak = prepare(model, large)
            ratios.append(ours / theirs)
            print(f"tokenizers {theirs:.1f} s, prepare {ours:.1f} s in {peak:.0f} MiB", flush=True)
        print(f"ratio: {spread(ratios)}")


if __name__ == "__main__":
    main()
