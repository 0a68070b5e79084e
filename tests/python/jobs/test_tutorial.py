"""Follows the console blocks of the tutorial, where `...` stands for any text."""

import os
import re
import shutil
import subprocess
import sys

from launchers import ROOT

PAGE = (ROOT / "docs/tutorials/move-a-deepspeed-script.md").read_text()
# In the build tree, `deepshard` is the C++ command, and torchrun's script is not on the path.
PROGRAMS = {
    "deepshard run": f"{sys.executable} -m deepshard_cli run",
    "torchrun --standalone": f"{sys.executable} -m torch.distributed.run --standalone --local-addr=127.0.0.1",
}


def test_the_excerpts_are_from_the_example():
    script = (ROOT / "examples/python/train.py").read_text()
    excerpts = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert [excerpt for excerpt in excerpts if excerpt not in script] == ["import deepshard as deepspeed\n"]


def test_the_commands_print_what_the_page_shows(tmp_path):
    folder = shutil.copytree(
        ROOT / "examples/python", tmp_path / "python", ignore=shutil.ignore_patterns("my-run", "tuned")
    )
    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", PAGE, re.MULTILINE)
    assert steps[0] == ("cd examples/python", "") and len(steps) == 5
    for command, shown in steps[1:]:
        for name, program in PROGRAMS.items():
            command = command.replace(name, program)
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        job = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert job.returncode == 0, job.stdout
        assert re.search(".*".join(map(re.escape, re.split(r"\.\.\.\n?", shown))), job.stdout, re.DOTALL), (
            job.stdout
        )
