import os

import pytest
from site_support import Grid, queue, slow_run_file, slurm
from support import cli, only_run, wait_until


@pytest.fixture(autouse=True)
def empty_queue():
    if "LARGEBATCH_TEST_CLUSTER" not in os.environ:
        pytest.fail("these tests need their private cluster: run make test-slurm")
    yield
    if jobs := queue():
        slurm("scancel", *jobs)
        wait_until(lambda: not queue(), 120, 1)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, photo_pack):
    """The run, trained by one local process."""
    folder = tmp_path_factory.mktemp("unbroken")
    cli("train", slow_run_file(folder, photo_pack), "--results", folder)
    return only_run(folder)


@pytest.fixture
def grid(tmp_path, photo_pack):
    return Grid([slow_run_file(tmp_path, photo_pack)], tmp_path).site()
