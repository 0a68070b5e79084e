"""One run passes from the command to Python and back to a C++ program."""

import json
import subprocess

import pytest
import torch
from launchers import ROOT, SCRIPTS, run
from safetensors.torch import load_file

REFERENCE = ROOT / "tests/reference"
CASE = REFERENCE / "cases/z3_adamw_warmup_decay"


def output_of(*words):
    return subprocess.run([*map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_checkpoints_pass_between_cpp_and_python(tmp_path):
    config, model, text = CASE / "ds_config.json", REFERENCE / "model", REFERENCE / "text.txt"
    expected = [json.loads(line)["grad_norm"] for line in (CASE / "expected.jsonl").read_text().splitlines()]
    first, second = tmp_path / "command", tmp_path / "python"
    output_of(
        "deepshard",
        "train",
        "--config",
        config,
        "--model",
        model,
        "--data",
        text,
        "--steps",
        5,
        "--no-shuffle",
        "--output",
        first,
    )
    run("srun", SCRIPTS / "continue_run.py", config, first, second, 10)
    assert json.loads((second / "norms.json").read_text()) == pytest.approx(expected[5:10], rel=1e-4)

    assert json.loads(output_of("deepshard", "inspect", "--json", second))["saves"][0]["step"] == 10
    output_of("deepshard", "export", second, tmp_path / "exported")
    exported = load_file(tmp_path / "exported/model.safetensors")
    torch.testing.assert_close(exported, load_file(second / "weights.safetensors"), rtol=0, atol=0)

    norms = output_of("deepshard_continue_run", config, model, text, second, 15).split()
    assert [float(norm) for norm in norms] == pytest.approx(expected[10:15], rel=1e-4)
