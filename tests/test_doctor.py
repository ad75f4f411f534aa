"""The doctor's judgements and drafts, on canned facts. tests/slurm/test_doctor_job.py runs its job."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import cli, write_toml

from largebatch.errors import UserError
from largebatch.launch import doctor, doctor_init, partitions, slurm
from largebatch.launch import doctor_checks as checks
from largebatch.launch.doctor_records import Finding, RankRecord, Visit
from largebatch.placement import GIB, Placement
from largebatch.profile import Profile, load_profile

SINFO = """\
cpu|c1|64|256000|(null)|(null)
gpu|g1|128|1030000|gpu:a100:8(S:0,2),shard:a100:64(S:0-1)|ib,amd
gpu|g2|96|515000|gpu:a100:8(S:0-1)|ib
gpu|g3|96|515000|gpu:a100:8(S:0-1)|ib
gpu|g4|16|64000|gpu:v100:2(S:0),gpu:t4:1(S:1)|(null)
"""
PARTITIONS = """\
PartitionName=cpu Default=YES MaxNodes=UNLIMITED MaxTime=UNLIMITED State=UP MaxMemPerCPU=2048
PartitionName=gpu AllowAccounts=a,b Default=NO MaxNodes=2 MaxTime=04:30:00 State=UP MaxMemPerNode=UNLIMITED
"""
CONFIG = {
    "JobRequeue": 1,
    "MaxArraySize": 1001,
    "SchedulerParameters": "bf_continue,max_array_tasks=200",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CORE_MEMORY",
}


@pytest.fixture
def drafted(tmp_path, monkeypatch):
    def draft(partition=None, **config):
        answers = {
            "config": "".join(f"{name:23} = {value}\n" for name, value in (CONFIG | config).items()),
            "partition": PARTITIONS,
            "g2": "NodeName=g2 CPUEfctv=88 CPUTot=96 OS=Linux 5.14 #1 SMP MemSpecLimit=15000\n",
            "c1": "NodeName=c1 CPUTot=64\n",
        }
        monkeypatch.setattr(slurm, "call", lambda *words: SINFO if words[0] == "sinfo" else answers[words[-1]])
        doctor_init.write_draft(tmp_path / "site.toml", partition)
        return load_profile(tmp_path / "site.toml")

    return draft


def test_a_draft_describes_the_commonest_gpu_node_within_the_limits(drafted):
    assert drafted() == Profile(
        partition="gpu",
        gpus_per_node=8,
        gpu_type="a100",
        cpus_per_node=88,
        memory_per_node_gb=463,
        max_ranks=16,
        time_limit_minutes=270,
        max_array_size=200,
        local_scratch="/tmp",
    )


def test_a_draft_for_a_restrictive_site(drafted):
    profile = drafted(JobRequeue=0, MaxArraySize=0, SelectType="select/linear", SelectTypeParameters="NONE")
    assert (profile.requeue, profile.max_array_size, profile.gpu_flag) == (False, 1, "gres")
    assert profile.memory_flag == "none"


def test_a_draft_for_a_named_partition_never_overwrites(drafted, tmp_path):
    with pytest.raises(UserError, match="did you mean 'cpu'"):
        drafted("cpus")
    profile = drafted("cpu")
    assert (profile.gpus_per_node, profile.time_limit_minutes, profile.memory_per_node_gb) == (0, 1440, 128)
    with pytest.raises(UserError, match="exists"):
        drafted("gpu")
    assert load_profile(tmp_path / "site.toml") == profile


def test_slurm_s_notations():
    assert doctor_init.gpus_in("gpu:4,mps:400") == {"": 4}
    assert doctor_init.gpus_in("gpu:1g.10gb:7(S:0),gpu:k80:no_consume:2,nvme:1500G") == {"1g.10gb": 7, "k80": 2}
    assert [partitions.minutes_in(text) for text in ("2-01:05:00", "00:00:30", "UNLIMITED")] == [2945, 1, None]


def test_partition_limits(monkeypatch):
    monkeypatch.setattr(slurm, "call", lambda *words: PARTITIONS)
    assert "MaxTime=04:30:00" in partitions.exceeded_limit("gpu", 2, 271)
    assert "MaxNodes=2" in partitions.exceeded_limit("gpu", 3, 270)
    for partition, nodes in (("gpu", 2), ("gpu,cpu", 3), (None, 3)):
        assert partitions.exceeded_limit(partition, nodes, 270) is None


def visit(folder=Path(), **profile):
    site = Profile.parse({"gpus_per_node": 2, "cpus_per_node": 4, "gpu_memory_gb": 80} | profile)
    return Visit(folder, site, Placement("cuda", 2, 4, 2), [], 60)


def verdicts(findings):
    return [finding.verdict for finding in findings]


def test_gpus_are_held_against_the_profile():
    assert verdicts(checks.gpus(visit(), "H100", 79 * GIB, 2)) == ["ok"]
    assert verdicts(checks.gpus(visit(), "A100", 39 * GIB, 2)) == ["failed"]
    assert verdicts(checks.gpus(visit(), "H200", 140 * GIB, 2)) == ["warning"]
    assert "failed" in verdicts(checks.gpus(visit(), "H100", 79 * GIB, 1))
    assert verdicts(checks.gpus(visit(gpu_flag="gpus-per-task"), "H100", 79 * GIB, 1)) == ["ok"]


def test_ranks_are_compared_with_each_other():
    first = RankRecord(0, "a", [0, 1], "torch 2.9", "GPU-0", {"imagenet": "abc"})
    fine = replace(first, rank=1, cores=[2, 3], gpu="GPU-1")
    assert not list(checks.agreement([first, fine, replace(first, host="b")]))
    odd = replace(first, packages="torch 2.10", packs={"imagenet": "abd"})
    assert [finding.check for finding in checks.agreement([first, odd])] == ["packages", "data", "devices"]
    assert verdicts(checks.cores([first, other], "a", 2) for other in (fine, odd)) == ["ok", "failed"]


def test_versions_locked_memory_transport_and_mounts():
    torches = ({"torch": version} for version in ("2.8.1", "2.10.0+cu128", "2.15.0a0"))
    assert verdicts(checks.versions(each, ["torch<2.15,>=2.9"]) for each in torches) == ["failed", "ok", "failed"]
    strict = visit(require_infiniband=True)
    limits = ((strict, None), (strict, 8 << 20), (visit(), 8 << 20))
    assert verdicts(checks.locked_memory(*each) for each in limits) == ["ok", "failed", "warning"]
    found = ({"transport": name, "bus_gb_per_s": 9} for name in ("infiniband", "roce", "sockets"))
    assert verdicts(checks.transport(strict, each) for each in found) == ["ok", "warning", "warning"]
    mounts = "/dev/a / ext4 rw 0 0\nhost:/x /my\\040data nfs4 rw 0 0\n"
    assert [checks.file_system(Path(path), mounts) for path in ("/my data/x", "/my")] == ["nfs4", "ext4"]


def test_the_rank_that_is_furthest_behind_is_blamed(tmp_path):
    waiting, hung = Finding("other ranks", "failed", "waited"), Finding("data", "failed", "hung")
    for rank in range(3):
        RankRecord(rank, "a", [0], checks_begun=7, unfinished=waiting).write(tmp_path)
    RankRecord(3, "b", [0], checks_begun=4, unfinished=hung).write(tmp_path)
    assert doctor.rank_findings(visit(tmp_path))[1:] == [replace(hung, detail="on b: hung")]


def test_a_job_without_a_log_points_at_the_results_folder(tmp_path):
    (finding,) = doctor.job_findings(visit(tmp_path))
    assert (finding.check, finding.verdict) == ("results folder", "failed")


def test_a_local_profile_is_checked_directly(tmp_path):
    site = {"scheduler": "local", "gpus_per_node": 0, "cpus_per_node": 1, "data": {"imagenet": "missing"}}
    output = cli("doctor", "--cluster", write_toml(tmp_path / "site.toml", site), "--results", tmp_path, ok=False)
    assert "missing does not exist" in output and "Remedy" in output and "single rank" in output
    assert output.endswith("these checks failed: data\n")


def test_the_login_node_needs_no_torch():
    modules = "largebatch.cli, largebatch.launch.doctor, largebatch.launch.doctor_init, largebatch.sync.nccl_log"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
