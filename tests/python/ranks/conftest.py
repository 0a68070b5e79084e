"""Every rank of a job runs the tests of this folder, in the same order."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

import deepshard


@pytest.fixture(autouse=True, scope="session")
def connected():
    deepshard.init_distributed()


@pytest.fixture
def shared_folder():
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    yield Path(names[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(names[0])
