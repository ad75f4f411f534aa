"""Packs on a node's own disk."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from layouts import class_folders, contents, write

from largebatch.data import staging
from largebatch.data.header import split_path
from largebatch.data.prepare import prepare, prepare_decoded
from largebatch.data.staging import stage

# Stops in mid-copy, holding the lock, until its input closes.
PAUSING_STAGER = """
import itertools, pathlib, sys
from largebatch.data.staging import stage
ticks = itertools.count()
stage(*map(pathlib.Path, sys.argv[1:]), lambda: next(ticks) == 3 and (print(flush=True), sys.stdin.read()))
"""


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staging")
    prepare(write(folder / "source", class_folders()), folder / "pack")
    prepare_decoded(folder / "pack")
    return folder / "pack"


def paused_stager(pack, scratch):
    command = [sys.executable, "-c", PAUSING_STAGER, pack, scratch]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def test_each_pack_is_copied_once_and_again_if_damaged(pack, tmp_path):
    for each in (pack, pack / "decoded-256"):
        copy = stage(each, tmp_path, lambda: None)
        assert copy.is_relative_to(tmp_path) and contents(copy) == contents(each)
        assert stage(each, tmp_path, pytest.fail) == copy and not (copy / "decoded-256").exists()
    split_path(copy, "val").unlink()
    assert contents(stage(each, tmp_path, lambda: None)) == contents(each)


def test_a_second_rank_ticks_while_it_waits_and_copies_nothing(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_copy_pack", lambda *arguments: pytest.fail("copied twice"))
    monkeypatch.setattr(staging, "TICK_S", 0.01)
    ticks = []

    def tick():
        ticks.append(None)
        if len(ticks) == 3:
            first.stdin.close()

    with paused_stager(pack, tmp_path) as first:
        assert contents(stage(pack, tmp_path, tick)) == contents(pack) and len(ticks) >= 3


def test_a_killed_copy_is_made_again(pack, tmp_path):
    with paused_stager(pack, tmp_path) as first:
        first.kill()
    assert list(tmp_path.glob("packs/*/train.arrow")) and not list(tmp_path.glob("packs/*/pack.json"))
    copy = stage(pack, tmp_path, lambda: None)
    assert copy != pack and contents(copy) == contents(pack)


def test_without_room_the_pack_is_read_in_place(pack, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    assert stage(pack, tmp_path, lambda: None) == pack
    assert "1.0 GB are free" in capsys.readouterr().err and not list(tmp_path.glob("packs/*/*"))
