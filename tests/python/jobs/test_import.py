"""Runs that DeepSpeed saved at step 5 on 2 ranks go on here, with DeepSpeed's losses for steps 6 to 10."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from launchers import ROOT, SCRIPTS, finish, run, start

from deepshard import Error
from deepshard._import import _copy_files_of_trainer, import_checkpoint

SAVED = Path(__file__).parent / "saved_by_deepspeed"
TOLERANCES = {
    "stage1": 1e-5,
    "stage2": 1e-5,
    "stage3": 1e-5,
    "muon_stage2": 1e-5,
    "muon_stage3": 1e-5,
    "adagrad": 1e-5,
    "lion": 1e-5,
    "bf16": 2e-3,
}


def losses_in(folder):
    return json.loads((folder / "losses.json").read_text())


def test_a_script_goes_on_with_three_ranks(tmp_path):
    words = [SCRIPTS / "llama_run.py", "deepshard"]
    for name in TOLERANCES:
        import_checkpoint(SAVED / name, tmp_path / name)
        words += [SAVED / name / "ds_config.json", tmp_path / name]
    finish(start("srun", words, hosts="aaa"))
    for name, tolerance in TOLERANCES.items():
        assert losses_in(tmp_path / name) == pytest.approx(losses_in(SAVED / name), rel=tolerance), name


def test_the_command_goes_on_with_three_ranks(tmp_path):
    saved, output = SAVED / "stage3", tmp_path / "run"
    assert "imported step 5" in run("python", "-m", "deepshard_cli", "import", saved, output)
    numpy.save(tmp_path / "tokens.npy", (numpy.arange(2000) ** 2 // 7 % 51).astype(numpy.int32))
    command = [
        "mpirun",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-np",
        "3",
        "deepshard",
        "train",
        "--no-shuffle",
    ]
    command += [f"--config={saved}/ds_config.json", f"--model={ROOT}/tests/pretrained/families/llama"]
    command += [
        f"--data={tmp_path}/tokens.npy",
        "--seq-len=16",
        "--steps=10",
        f"--output={output}",
        "--resume",
    ]
    subprocess.run([*command, f"--metrics={tmp_path}/metrics"], check=True)
    rows = [json.loads(line) for line in (tmp_path / "metrics").read_text().splitlines()]
    assert [row["step"] for row in rows] == [6, 7, 8, 9, 10]
    assert [row["loss"] for row in rows] == pytest.approx(losses_in(saved), rel=1e-5)


def test_the_trainer_goes_on(tmp_path):
    import_checkpoint(SAVED / "trainer", tmp_path / "checkpoint-3")
    script = [SCRIPTS / "trainer.py", tmp_path, "stage-2", "--from-checkpoint-3"]
    run("torchrun", "-m", "deepshard_cli", "run", *script)
    expected = json.loads((SAVED.parent / "trainer_losses.json").read_text())
    assert losses_in(tmp_path)["stage-2"] == pytest.approx(expected["stage-2"], rel=1e-5)


def test_the_scheduler_of_an_adapters_run_gets_an_entry_for_the_trainers_empty_group(tmp_path):
    source = shutil.copytree(SAVED / "trainer", tmp_path / "source")
    (source / "adapter_config.json").write_text("{}")
    torch.save({"base_lrs": [0.01], "last_epoch": 3}, source / "scheduler.pt")
    (tmp_path / "run").mkdir()
    _copy_files_of_trainer(source, tmp_path / "run", groups=1)
    assert torch.load(tmp_path / "run/scheduler.pt") == {"base_lrs": [0.01, 0.01], "last_epoch": 3}


def test_files_of_different_steps_are_refused(tmp_path):
    source = shutil.copytree(SAVED / "stage2", tmp_path / "source")
    shutil.copy(next(SAVED.glob("trainer/*/*pp_rank_1*optim_states.pt")), source / "global_step5")
    with pytest.raises(Error, match="different steps"):
        import_checkpoint(source, tmp_path / "run")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_file_is_run(tmp_path):
    source = shutil.copytree(SAVED / "stage1", tmp_path / "source")
    file = source / "global_step5/mp_rank_00_model_states.pt"
    state = torch.load(file, weights_only=True) | {"extra": Payload(tmp_path / "made")}
    torch.save(state, file)
    with pytest.raises(Error, match="cannot read it safely"):
        import_checkpoint(source, tmp_path / "run")
    assert not (tmp_path / "made").exists()


def test_the_file_named_latest_may_have_been_edited(tmp_path):
    source = shutil.copytree(SAVED / "stage2", tmp_path / "my rün")
    (source / "latest").write_bytes(b"\xef\xbb\xbfglobal_step5\r\n")
    assert "imported step 5" in import_checkpoint(source, tmp_path / "a")[-1]
    assert "imported step 5" in import_checkpoint(source / "global_step5", tmp_path / "b")[-1]


@pytest.mark.parametrize(
    ("name", "pattern", "damage", "message"),
    [
        ("stage2", "*/*pp_rank_1*optim_states.pt", Path.unlink, "saved by 2 ranks"),
        ("stage3", "*/*pp_rank_0*model_states.pt", Path.unlink, "of rank 0"),
        ("stage3", "*/*pp_rank_1*model_states.pt", Path.unlink, "saved by 2 ranks"),
        ("stage1", "*/*pp_rank_1*optim_states.pt", lambda file: os.truncate(file, 5000), "is damaged"),
        ("stage1", "*/*model_states.pt", lambda file: file.write_text("version 1"), "is damaged"),
        ("stage1", "*/*model_states.pt", lambda file: torch.save({}, file), "not laid out"),
        (
            "stage1",
            "*/*model_states.pt",
            lambda file: (file.parent / "mp_rank_01_x").touch(),
            "tensor or pipe",
        ),
        ("stage1", "latest", Path.unlink, "global_step5"),
        ("stage1", "latest", lambda file: file.write_text("global_step6"), "no folder"),
    ],
)
def test_a_faulty_checkpoint_is_refused_and_nothing_is_written(tmp_path, name, pattern, damage, message):
    source = shutil.copytree(SAVED / name, tmp_path / "source")
    damage(next(source.glob(pattern)))
    with pytest.raises(Error, match=message):
        import_checkpoint(source, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_used_folder_is_not_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    words = [sys.executable, "-m", "deepshard_cli", "import", SAVED / "stage1", tmp_path]
    outcome = subprocess.run(words, check=False, capture_output=True, text=True)
    assert outcome.returncode == 1 and "not an empty folder" in outcome.stderr
    assert os.listdir(tmp_path) == ["notes"]
