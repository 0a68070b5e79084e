import json
import shutil

import pytest
from launchers import ROOT, run

REFERENCE = ROOT / "tests/reference"
CHANGES = {
    "import deepspeed\n": "import deepshard as deepspeed\n",
    "from deepspeed.accelerator": "from deepshard.accelerator",
    'hasattr(engine.optimizer, "_global_grad_norm")': "True",
}


def rows_of(case):
    return [json.loads(line) for line in (case / "expected.jsonl").read_text().splitlines()]


def test_the_recording_script_reproduces_deepspeeds_runs(tmp_path):
    copy = shutil.copytree(REFERENCE, tmp_path / "reference", ignore=shutil.ignore_patterns("expected.jsonl"))
    script = (copy / "record.py").read_text()
    for old, new in CHANGES.items():
        assert script.count(old) == 1
        script = script.replace(old, new)
    (copy / "record.py").write_text(script)
    cases = sorted((copy / "cases").iterdir())
    run("torchrun", copy / "record.py", "cases", *cases)
    assert len(cases) == 15
    for case in cases:
        tolerance = float((case / "tolerance.txt").read_text())
        for ours, theirs in zip(rows_of(case), rows_of(REFERENCE / "cases" / case.name), strict=True):
            assert ours["lr"] == pytest.approx(theirs["lr"], rel=1e-6), case.name
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance), case.name
            assert ours["grad_norm"] == pytest.approx(
                theirs["grad_norm"], rel=0.2 if "bf16" in case.name else 3e-3
            ), case.name
