"""The doctor on a real scheduler."""

import os
import re
import shutil
from dataclasses import replace

import pytest
from site_support import Grid, queue, slurm
from support import cli, processes_mentioning, wait_until

from largebatch.data.header import read_header
from largebatch.profile import load_profile

pytestmark = pytest.mark.slurm


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / "it's $HOME"
    yield Grid([], folder).site
    wait_until(lambda: not queue() and not processes_mentioning(folder), 15)


def test_a_sound_profile_passes(site, photo_pack, tmp_path):
    grid = site(local_scratch=str(tmp_path), checkpoint_folder="saved", data={"photos": str(photo_pack)})
    output = grid.command("doctor")
    assert re.search(r"ok +network +2 ranks on 2 nodes over gloo, [\d.]+ GB/s", output)
    assert re.search(r"ok +checkpoint folder", output) and "photos: 130 training images" in output
    assert "warning" not in output and not list((grid.folder / "saved").iterdir())


def test_a_refusal_is_quoted(site):
    assert re.search(r"failed +submission .*Invalid partition", site(partition="nope").command("doctor", ok=False))


def test_setup_python_and_a_time_limit_that_would_wait_for_ever(site):
    slurm("scontrol", "update", "PartitionName=high", "MaxTime=20")
    try:
        grid = site(partition="high", setup=["true", "no-module load cuda"], python=["/no/python"])
        output = grid.command("doctor", ok=False)
    finally:
        slurm("scontrol", "update", "PartitionName=high", "MaxTime=UNLIMITED")
    assert "failed: no-module load cuda" in output and "/no/python: No such file" in output
    assert "MaxTime=00:20:00" in output and output.endswith("failed: submission, setup, python\n")


def test_a_job_that_does_not_start_is_cancelled(site):
    assert "did not start in time" in site(sbatch={"hold": True}).command("doctor", "--queue-minutes", 0, ok=False)


def test_ranks_that_cannot_connect(site):
    output = site(environment={"GLOO_SOCKET_IFNAME": "lo"}).command("doctor", "--timeout", 25, ok=False)
    assert "GLOO_SOCKET_IFNAME" in output and output.endswith("these checks failed: network\n")


def test_a_check_that_hangs_is_ended_and_named(site, tmp_path, photo_pack):
    pack = shutil.copytree(photo_pack, tmp_path / "pack")
    header = read_header(pack)
    replace(header, file_bytes=header.file_bytes | {"train": 0}).write(pack)
    (pack / "train.arrow").unlink()
    os.mkfifo(tmp_path / "pack" / "train.arrow")  # opening it blocks, as a dead file server would
    output = site(data={"stuck": str(tmp_path / "pack")}).command("doctor", "--timeout", 2, ok=False)
    assert "took over 2 s" in output and output.endswith("these checks failed: data\n")


def test_init_describes_the_cluster(tmp_path):
    cli("doctor", "--init", cwd=tmp_path)
    profile = load_profile(tmp_path / "cluster.toml")
    assert (profile.partition, profile.gpus_per_node, profile.cpus_per_node, profile.max_ranks) == ("main", 4, 16, 16)
