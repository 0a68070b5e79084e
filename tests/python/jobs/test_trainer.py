import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from launchers import SCRIPTS, run

EXPECTED = json.loads((Path(__file__).parent / "trainer_losses.json").read_text())
RUN = ["-m", "deepshard_cli", "run"]


@pytest.mark.parametrize(
    ("launcher", "names"),
    [("torchrun", ["stage-2", "stage-3-own-optimizer"]), ("mpirun", ["stage-2-own-optimizer", "stage-3"])],
)
def test_a_trainer_script_gives_deepspeeds_losses_resumes_and_saves_a_model(launcher, names, tmp_path):
    run(launcher, *RUN, SCRIPTS / "trainer.py", tmp_path, *names, "--resume")
    losses = json.loads((tmp_path / "losses.json").read_text())
    generator = torch.Generator().manual_seed(8)
    tokens = torch.stack([torch.randint(16, (12,), generator=generator) for _ in range(8)])
    labels = tokens.masked_fill(torch.arange(12) < torch.arange(8).unsqueeze(1) % 7, -100)
    for name in names:
        assert losses[name] == pytest.approx(EXPECTED[name], rel=1e-5)
        assert losses[f"{name}, resumed"] == losses[name]
        model, report = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path / name / "model", output_loading_info=True
        )
        assert not any(report.values())
        assert model(input_ids=tokens, labels=labels).loss.item() == pytest.approx(losses[name][-1], rel=1e-5)


def test_a_trainer_that_would_not_divide_the_data_is_an_error(tmp_path):
    script = [SCRIPTS / "trainer.py", tmp_path, "stage-2", "--without-use-cpu"]
    assert "pass use_cpu=True" in run("python", *RUN, "--ranks", 2, *script, succeeds=False)


def test_a_loop_on_accelerate_with_zero_init_and_lora_equals_plain_training(tmp_path):
    assert "equal after 3 steps" in run("srun", *RUN, SCRIPTS / "accelerate_loop.py", tmp_path)
