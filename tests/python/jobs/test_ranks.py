"""Runs the tests of ../ranks, on the engine's two ways to connect ranks."""

import pytest
from launchers import ROOT, run

RANKS = ROOT / "tests/python/ranks"


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_two_ranks(launcher):
    run(launcher, "-B", "-m", "pytest", "-qx", RANKS)


def test_three_ranks():
    chosen = "random_jobs or mixture or test_pipeline or test_zero or full_gradients"
    run("torchrun", "-B", "-m", "pytest", "-qx", RANKS, "-k", chosen, ranks=3)


def test_one_process():
    run("python", "-B", "-m", "pytest", "-qx", RANKS, "-k", "random_jobs or mixture or resumed_run")
