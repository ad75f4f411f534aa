"""The transport check. The log lines are written to match the format strings in NCCL's and its plugins' sources."""

import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from torch import distributed

from largebatch.errors import UserError
from largebatch.sync import memlock, nccl_log, network
from largebatch.sync.world import World


def log(*messages):
    return "".join(f"[2026-03-01 10:00:00] gpu7:41:52 [0] NCCL INFO {message}\n" for message in messages)


def adapters(listing):
    return f"NET/IB : Using {listing} [RO]; OOB ib0:10.0.0.7<0>"


def via(route):
    return f"Channel 00/0 : 7[7] -> 8[0] [send] via NET/{route}"


MIXED = adapters("[0]mlx5_0:1/IB [1]mlx5_1:1/RoCE")
GOOD = log(adapters("[0]mlx5_0:1/IB"), "Using network IB", via("IB/0/GDRDMA"))
FALLBACK = log("NET/IB : No device found.", "NET/Socket : Using [0]ib0:10.0.0.7<0>", "Using network Socket")
LOGS = {
    "native": (GOOD, "infiniband"),
    "a rank with no connection of its own": (log(adapters("[0]mlx5_0:1/IB"), "Using network IB"), "infiniband"),
    "sockets over ib0": (FALLBACK, "sockets"),
    "adapters found but not used": (log(MIXED, "Using network Socket", via("Socket/0")), "sockets"),
    "adapters found and nothing chosen": (log(MIXED), "unknown"),
    "roce": (log(adapters("[0]mlx5_0:1/RoCE"), "Using network IB"), "roce"),
    "the adapter in use, through a proxy": (log(MIXED, via("IB/1(3)/GDRDMA(PCI)/Shared")), "roce"),
    "either adapter": (log(MIXED, "Using network IB"), "infiniband+roce"),
    "fused": (log(adapters("[0]={[0] a:1/IB, [1] b:1/IB} [2]c:1/RoCE"), via("IB/1")), "infiniband+roce"),
    "rails and planes": (log(adapters("[0]mlx5_0:1:2:0/IB"), via("IB/0")), "infiniband"),
    "plugin": (log(adapters("[0]mlx5_0:1/IB/SHARP"), "Using network IBext_v8", via("IBext_v8/0")), "infiniband"),
    "ucx": (log(adapters("[0]mlx5_0:1/IB"), "Using network UCX"), "unknown"),
    "efa": (log("NET/OFI Selected Provider is efa (found 4 nics)", via("AWS Libfabric/0")), "efa"),
    "libfabric on tcp": (log("NET/OFI Selected provider is tcp, fabric is x", "Using network Libfabric"), "sockets"),
    "empty": ("", "unknown"),
}


@pytest.mark.parametrize(("text", "transports"), LOGS.values(), ids=LOGS)
def test_transports(text, transports):
    assert nccl_log.parse(text).transports == set(transports.split("+"))


def test_gpudirect_sharp_and_warnings():
    plain = nccl_log.parse(log(via("IB/0"), "NET/IB : GPU Direct RDMA Disabled for HCA 0"))
    assert (plain.gpudirect, plain.sharp, plain.warnings) == (False, False, ())
    warning = "\ngpu7:41:52 [0] misc/ibvwrap.cc:9 NCCL WARN Call to ibv_create_cq failed\n"
    full = nccl_log.parse(GOOD + log("CollNet 00/0 : 0 [send] via COLLNET/SHARP/0") + 2 * warning)
    assert (full.gpudirect, full.sharp, full.warnings) == (True, True, ("Call to ibv_create_cq failed",))


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    ("level", "subsystems", "expected"),
    [
        ("WARN", "", ("INFO", "INIT,BOOTSTRAP,ENV")),
        ("TRACE", "GRAPH", ("TRACE", "INIT,GRAPH")),
        ("INFO", "^init,COLL", ("INFO", "^COLL")),
        ("INFO", "^INIT", ("INFO", "ALL")),
    ],
)
def test_a_site_s_debug_settings_are_only_added_to(environment, tmp_path, level, subsystems, expected):
    environment |= {"NCCL_DEBUG": level, "NCCL_DEBUG_SUBSYS": subsystems}
    network.start_log(tmp_path, 0)
    assert (environment["NCCL_DEBUG"], environment["NCCL_DEBUG_SUBSYS"]) == expected


def test_a_site_s_log_file_is_kept_only_if_each_rank_gets_its_own(environment, tmp_path):
    environment["NCCL_DEBUG_FILE"] = f"{tmp_path}/%h.%p"
    assert network.start_log(Path("unused"), 3) == tmp_path / f"{socket.gethostname().split('.')[0]}.{os.getpid()}"
    environment["NCCL_DEBUG_FILE"] = f"{tmp_path}/%h"
    assert network.start_log(tmp_path / "5%p", 3) == tmp_path / "5%p" / "nccl-3.log"
    assert environment["NCCL_DEBUG_FILE"] == f"{tmp_path}/5%%p/nccl-3.log"


def test_an_earlier_log_is_kept_but_is_no_evidence(environment, tmp_path):
    (tmp_path / "nccl-0.log").write_text(GOOD)
    assert nccl_log.read(network.start_log(tmp_path, 0)).transports == {"unknown"}
    assert (tmp_path / "nccl-0.log.previous").read_text() == GOOD


@pytest.fixture
def verify(tmp_path, monkeypatch):
    """Rank 0 of two, on InfiniBand, with a peer that has the given log."""
    monkeypatch.setattr(distributed, "get_backend", lambda: "nccl")
    monkeypatch.setattr(memlock, "limit", lambda: None)
    (tmp_path / "log").write_text(GOOD)

    def run(peer_log, required=True, add=lambda tensor: tensor.mul_(2), **peer):
        class Pair(World):
            sum = staticmethod(add)

            def gather(self, own):
                return [own, replace(own, host="gpu8", evidence=nccl_log.parse(peer_log), **peer)]

        return network.verify(Pair(0, 2), 2, tmp_path / "log", required)

    return run


def test_the_record_has_the_slowest_rank_s_bandwidth_and_no_paths(verify):
    assert verify(GOOD, seconds=1) == {
        "transport": "infiniband",
        "bus_gb_per_s": 0.00105,
        "locked_memory_bytes": None,
        "nccl_networks": ["IB"],
        "gpudirect": True,
        "sharp": False,
    }
    assert verify(FALLBACK, required=False)["transport"] == "infiniband+sockets"


def test_one_bad_rank_stops_the_others(verify):
    with pytest.raises(UserError, match=r"sockets on 1 of 2 .*rank 1 on gpu8.*No device found.*limited to 64 KiB"):
        verify(FALLBACK, locked_memory=65536)
    with pytest.raises(UserError, match="unknown on 1 of 2"):
        verify("")
    with pytest.raises(UserError, match="wrong sum"):
        verify(GOOD, add=lambda tensor: tensor)


def test_a_failure_to_pin_is_blamed_on_the_limit_only_if_it_is_low(verify, monkeypatch):
    def fail(tensor):
        raise distributed.DistBackendError("Call to ibv_reg_mr failed with error Cannot allocate memory")

    with pytest.raises(distributed.DistBackendError):
        verify(GOOD, add=fail)
    monkeypatch.setattr(memlock, "limit", lambda: 8 << 20)
    with pytest.raises(UserError, match=r"8,192 KiB.*ulimit -l"):
        verify(GOOD, add=fail)
