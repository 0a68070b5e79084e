"""Runs the tests of ../ranks, on the engine's two ways to connect ranks."""

from launchers import ROOT, finish, run, start

RANKS = ROOT / "tests/python/ranks"


def test_two_ranks_of_torchrun():
    run("torchrun", "-B", "-m", "pytest", "-qx", RANKS)


def test_two_ranks_of_mpirun():
    run(
        "mpirun", "-B", "-m", "pytest", "-qx", RANKS, "-k", "test_architectures or test_pipeline or test_zero"
    )


def test_three_ranks_that_claim_to_be_on_two_hosts():
    chosen = "random_jobs or test_pipeline or test_zero or full_gradients"
    finish(start("srun", ["-B", "-m", "pytest", "-qx", RANKS, "-k", chosen], hosts="aba"))


def test_one_process():
    run("python", "-B", "-m", "pytest", "-qx", RANKS, "-k", "random_jobs or mixture or resumed_run")
