"""`prepare` as a job."""

import re

import pytest
from layouts import class_folders, contents, official, write
from support import ROOT, cli, wait_until

from largebatch.data.decoded import decoded_path
from largebatch.data.header import read_header
from largebatch.data.prepare import prepare
from largebatch.launch import slurm

pytestmark = pytest.mark.slurm


def test_a_job_writes_the_pack_and_a_repeated_one_finds_it_done(tmp_path):
    write(tmp_path / "my source", official())
    (tmp_path / "my source" / "ILSVRC2012_devkit_t12.tar.gz").rename(tmp_path / "kit.tar.gz")
    command = ["prepare", "my source", "pack", "--labels", "kit.tar.gz", "--decoded"]
    outputs = [cli(*command, "--cluster", ROOT / "jobs/clusters/test.toml", cwd=tmp_path) for _ in range(2)]
    jobs = dict(re.search(r"submitted job (\d+); its log is (.*)", output).groups() for output in outputs)
    wait_until(lambda: not jobs.keys() & slurm.call("squeue", "--noheader", "--format=%i").split())
    expected = prepare(write(tmp_path / "folders", class_folders()), tmp_path / "local")
    for log in jobs.values():
        assert (tmp_path / log).read_text().count(expected.fingerprint) == 2
    assert contents(tmp_path / "pack") == contents(tmp_path / "local")
    assert read_header(decoded_path(tmp_path / "pack")).size == [256, 256]
