import shutil
from pathlib import Path

import pytest
from launchers import SCRIPTS, run

import deepshard


def test_importing_changes_nothing_in_pytorch():
    assert run("python", SCRIPTS / "guest.py").splitlines()[-1] == "[]"


def test_another_version_of_pytorch_is_an_error_at_import(tmp_path):
    for package in ("deepshard", "deepshard_cli"):
        shutil.copytree(
            Path(deepshard.__file__).parents[1] / package,
            tmp_path / package,
            ignore=shutil.ignore_patterns("*.so"),
        )
    (tmp_path / "deepshard/torch_version.txt").write_text("2.0.0+cpu\n")
    output = run("python", "-c", "import deepshard", cwd=tmp_path, succeeds=False)
    assert "ImportError: this deepshard was compiled against torch 2.0.0+cpu, but torch 2.1" in output


@pytest.mark.parametrize(("launcher", "transport"), [("srun", "auto"), ("srun", "mpi"), ("mpirun", "mpi")])
def test_a_wait_releases_the_gil_and_answers_ctrl_c(launcher, transport):
    assert "interrupted in backward" in run(launcher, SCRIPTS / "waiting.py", "idles", transport)


@pytest.mark.parametrize("transport", ["auto", "mpi"])
@pytest.mark.parametrize("what", ["raises", "dies"])
def test_a_rank_that_ends_is_named_by_the_other(what, transport):
    output = run("srun", SCRIPTS / "waiting.py", what, transport, succeeds=False)
    assert "deepshard.Error: rank 1 has " in output


def test_run_gives_the_name_deepspeed_to_that_process_only():
    output = run("python", "-m", "deepshard_cli", "run", SCRIPTS / "alias.py", "--ranks", "x", succeeds=False)
    assert output.splitlines()[:3] == ["['--ranks', 'x'] 0.19.6 {'deepshard'}", "worker True", "program 1"]
    assert "deepshard does not have deepspeed.moe" in output


def test_run_passes_local_rank_to_a_script_that_declares_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--local_rank', default=-1)\nprint(parser.parse_args().local_rank)\n"
    )
    assert run("srun", "-m", "deepshard_cli", "run", tmp_path / "script.py").split() == ["0", "1"]
