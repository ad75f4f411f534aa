"""The trial of the fast paths, on the CPU and with planted faults. Its times are planted too."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from support import ROOT, make_spec, processes_mentioning, wait_until, write_toml

from largebatch import fast_paths
from largebatch.errors import UserError
from largebatch.fast_paths import CUDA_GRAPHS, FAST_PATHS, SPACE_TO_DEPTH, TRITON
from largebatch.launch.doctor_checks import fast_path_findings
from largebatch.launch.hardware import setup_of
from largebatch.placement import Placement
from largebatch.profile import Profile, Site, load_profile, this_machine
from largebatch.pulse import Pulse, Stopped
from largebatch.store import Store, digest
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train import compute
from largebatch.trial import candidate, choice, isolation, run, subject
from largebatch.trial.agreement import disagreement
from largebatch.trial.graphs_on_ranks import Clearance, cluster_key
from largebatch.trial.isolation import CandidateFailed
from largebatch.trial.subject import Subject
from largebatch.trial.turns import lock_folder
from largebatch.trial.verdicts import Trial, trial_paths

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def bf16_on_the_cpu(monkeypatch):
    monkeypatch.setattr(compute, "autocast_type", lambda precision, _: torch.bfloat16 if precision == "mixed" else None)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def make_task(photo_pack, tmp_path):
    def make(site=None, placement=None, **changes):
        spec = make_spec(**{"precision": "mixed"} | changes)
        placed = Placement(**{"micro_batch": 16} | (placement or {}))
        return Task(spec, Store(tmp_path).run(spec.hash), photo_pack, placed, site=Site(**site or {}))

    return make


class Candidates:
    """Stands in for the candidates' processes. Each path halves the time of a pass, unless it has a fault."""

    def __init__(self):
        self.faults, self.tried = {}, []

    def __call__(self, task, device, timed, limit_s, tick):
        tick()
        paths = task.placement.fast_paths
        self.tried.append(paths)
        fault = self.faults.get(paths[-1] if paths else "stock")
        if fault in ("hung", "crashed"):
            raise CandidateFailed(fault, fault)
        values = {"the loss": torch.tensor(2.0 if fault == "wrong" else 1.0)}
        return candidate.Measurement(values, 0.008 / 2 ** len(paths) * (1.98 if fault == "slower" else 1))


@pytest.fixture
def candidates(monkeypatch):
    monkeypatch.setattr(run, "measure_apart", planted := Candidates())
    monkeypatch.setattr(run, "PROCESS_S", 0)
    return planted


def chosen(task, world=None, pulse=None):
    with choice.fast_paths_chosen(task, world or World(), pulse or Pulse()) as (placed, made):
        assert placed.placement.fast_paths == made.paths
        return made


def test_paths_that_are_right_and_faster_are_kept_and_other_runs_reuse_the_verdict(make_task, candidates, monkeypatch):
    made = chosen(make_task())
    assert made.paths == FAST_PATHS and made.note is None
    assert candidates.tried == [(), (), FAST_PATHS[:1], FAST_PATHS[:2], FAST_PATHS]
    candidates.tried.clear()
    monkeypatch.setattr(run, "PROCESS_S", 15)  # every run is now too short for a trial
    assert chosen(make_task(seed=1, batch=80, optimizer={"lr": 1})) == made
    assert "too short" in chosen(make_task(image_size=24)).note
    monkeypatch.setattr(subject, "device_name", lambda device: "H100 (simulated)")
    assert chosen(make_task()).paths == ()
    assert not candidates.tried


def test_new_versions_call_for_a_new_trial(make_task, candidates, monkeypatch, tmp_path):
    chosen(make_task())
    monkeypatch.setattr(torch, "__version__", "99")
    chosen(make_task())
    monkeypatch.setattr(subject, "FAST_PATH_CODE", subject.FAST_PATH_CODE[1:])
    chosen(make_task())
    assert len(trial_paths(Store(tmp_path))) == 3


@pytest.mark.parametrize("fault", ["wrong", "slower", "hung", "crashed"])
def test_a_faulty_path_is_left_out_and_one_line_says_why(fault, make_task, candidates, tmp_path):
    candidates.faults[TRITON] = fault
    made = chosen(make_task())
    assert made.paths == candidates.tried[-1] == (CUDA_GRAPHS, SPACE_TO_DEPTH)
    assert made.note.startswith(f"Fast paths not used: triton ({fault.replace('slower', 'not clearly faster')}")
    (path,) = trial_paths(Store(tmp_path))
    assert path.name == made.trial_file
    assert [verdict.outcome for verdict in Trial.read(path).verdicts] == ["kept", fault, "kept"]


def test_doctor_shows_the_verdicts_and_a_damaged_file_is_replaced(make_task, candidates, tmp_path):
    candidates.faults[TRITON] = "wrong"
    made, store, site = chosen(make_task()), Store(tmp_path), Profile(gpus_per_node=1, cpus_per_node=1)
    (finding,) = fast_path_findings(site, store)
    assert finding.verdict == "warning" and made.trial_file in finding.remedy
    assert finding.detail.startswith("resnet-tiny, accumulated passes of 16 in bfloat16")
    assert "\nused: cuda-graphs (4 ms a pass against 8 ms)\nnot used: triton (wrong: the loss" in finding.detail
    trial_paths(store)[0].write_text("{")
    assert "is damaged" in fast_path_findings(site, store)[0].detail
    assert chosen(make_task()) == made and fast_path_findings(site, store) == [finding]


def test_a_failure_of_the_stock_path_leaves_no_verdict(make_task, candidates, tmp_path):
    candidates.faults["stock"] = "crashed"
    made = chosen(make_task())
    assert made.paths == () and "the stock path crashed" in made.note and not trial_paths(Store(tmp_path))


def test_the_setting_forces_the_stock_path_or_names_paths(make_task, candidates):
    chosen(make_task())
    candidates.tried.clear()
    assert chosen(make_task({"fast_paths": []})).paths == ()
    assert chosen(make_task({"fast_paths": [TRITON, SPACE_TO_DEPTH]}, precision="float32")).paths == (TRITON,)
    assert not candidates.tried


def test_the_variable_sets_the_field_with_or_without_a_profile(monkeypatch, tmp_path):
    file = write_toml(tmp_path / "site.toml", {"gpus_per_node": 1, "cpus_per_node": 1, "fast_paths": [TRITON]})
    assert load_profile(file).site.fast_paths == (TRITON,) and this_machine().fast_paths is None
    for text, paths in (("stock", ()), ("triton, cuda-graphs", (CUDA_GRAPHS, TRITON))):
        monkeypatch.setenv(fast_paths.VARIABLE, text)
        assert load_profile(file).site.fast_paths == this_machine().site.fast_paths == paths
    monkeypatch.setenv(fast_paths.VARIABLE, "tritn")
    with pytest.raises(UserError, match="triton"):
        this_machine()


def test_a_timing_on_forced_paths_is_another_timing():
    site = Profile(scheduler="local", gpus_per_node=1, cpus_per_node=1)
    assert setup_of(site).key != setup_of(site.replace(fast_paths=())).key


@pytest.mark.parametrize(
    ("changes", "paths"),
    [
        ({"precision": "float32"}, (CUDA_GRAPHS, TRITON)),
        ({"model": "dense-tiny"}, (CUDA_GRAPHS, TRITON)),
        ({"model": "alexnet-tiny", "model_args": {"norm": "lrn"}, "adversarial": 0.1}, (TRITON, SPACE_TO_DEPTH)),
        ({"model": "user_models:Classic"}, (TRITON,)),
        ({"model": "user_models:Classic", "model_args": {"norm": False}}, ()),
    ],
)
def test_only_paths_that_change_the_pass_are_tried(changes, paths, make_task):
    assert Subject.of(make_task(**changes), World()).applicable_paths() == paths


class Leader(World):
    """Rank 0 of two. The other rank's GPU may be of another model, and it may have been asked to stop."""

    other_model = other_stops = False

    def gather(self, value):
        if isinstance(value, str) and self.other_model:
            return [value, "another"]
        return [value, (None, self.other_stops) if isinstance(value, tuple) else value]


def test_several_ranks_get_graphs_only_once_doctor_has_passed_them_and_they_save_time(make_task, candidates, tmp_path):
    task, world = make_task(placement={"ranks": 2}), Leader(0, 2)
    key = cluster_key(task.site, CPU)
    for unfit in (replace(task, site=Site(fast_paths=FAST_PATHS)), task):
        made = chosen(unfit, world)
        assert made.paths == (TRITON, SPACE_TO_DEPTH) and "`largebatch doctor` must first pass" in made.note
    # Graphs save 4 ms in each of two passes, and the gradients take 51,240 bytes.
    Clearance(key, inside_gb_per_s=51_240 / 0.0079e9, between_gb_per_s=None).write(Store(tmp_path))
    assert chosen(task, world).paths == FAST_PATHS
    assert CUDA_GRAPHS not in chosen(make_task(placement={"ranks": 2, "nodes": 2}), world).paths
    Clearance(key, inside_gb_per_s=51_240 / 0.0081e9, between_gb_per_s=None).write(Store(tmp_path))
    made = chosen(task, world)
    assert made.paths == (TRITON, SPACE_TO_DEPTH) and "save 8 ms a step, and expose an all-reduce of 8.1" in made.note


def test_ranks_on_different_gpu_models_take_the_stock_path(make_task, candidates, monkeypatch):
    task = make_task(placement={"ranks": 2})
    assert chosen(task, Leader(0, 2)).paths
    monkeypatch.setattr(Leader, "other_model", True)
    made = chosen(task, Leader(0, 2))
    assert made.paths == () and "differ in GPU model" in made.note


def test_another_ranks_request_to_stop_ends_the_trial_without_a_verdict(make_task, candidates, monkeypatch, tmp_path):
    monkeypatch.setattr(Leader, "other_stops", True)
    with pytest.raises(Stopped):
        chosen(make_task(placement={"ranks": 2}), Leader(0, 2))
    assert not trial_paths(Store(tmp_path))
    monkeypatch.setattr(Leader, "other_stops", False)
    second, third = (chosen(make_task(placement={"ranks": 2}), Leader(0, 2)) for _ in range(2))
    assert "this one trains first" in second.note and third.paths == (TRITON, SPACE_TO_DEPTH)


def test_a_waiting_rank_shows_life_and_takes_rank_0s_choice(make_task, candidates):
    decided, pulse = choice.Choice((TRITON,)), Pulse()
    from_leader = [decided, None, None]

    class Follower(World):
        def gather(self, value):
            return [(from_leader.pop(), False) if isinstance(value, tuple) else value, value]

    assert chosen(make_task(placement={"ranks": 2}), Follower(1, 2), pulse) == decided
    assert pulse.beats == 3 and not candidates.tried


@contextmanager
def held_by_another_process(lock):
    lock.parent.mkdir(parents=True, exist_ok=True)
    script = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-uSc", script, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as it:
        it.stdout.readline()
        yield


def test_a_run_waits_for_another_runs_trial_and_takes_its_verdict(make_task, candidates, tmp_path):
    task, store, pulse = make_task(), Store(tmp_path), Pulse()
    key = Subject.of(task, World()).key(FAST_PATHS)
    with ThreadPoolExecutor(1) as thread, held_by_another_process(lock_folder(store) / digest(key)):
        waiting = thread.submit(chosen, task, World(), pulse)
        wait_until(lambda: pulse.beats)
        Trial(key, (), 0).write(store)
    assert waiting.result().trial_file and not candidates.tried


def test_a_trial_waits_until_it_has_a_shared_gpu_to_itself(make_task, candidates, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: type("Properties", (), {"uuid": "0"}))
    task, pulse = make_task({"runs_per_gpu": 2}), Pulse()
    with ThreadPoolExecutor(1) as thread, held_by_another_process(lock_folder(Store(tmp_path)) / "gpu-0" / "run-1"):
        waiting = thread.submit(chosen, task, World(), pulse)
        wait_until(lambda: pulse.beats)
        assert not candidates.tried
    assert waiting.result().paths == FAST_PATHS


def in_a_process(script, task, monkeypatch, limit_s=60, tick=lambda: None):
    monkeypatch.setattr(isolation, "COMMAND", [sys.executable, "-Sc", script])
    return isolation.measure_apart(task, CPU, True, limit_s, tick)


@pytest.mark.parametrize(
    ("script", "limit_s", "outcome", "detail"),
    [
        ("import time; time.sleep(600)", 0.5, "hung", "hung for"),
        ("raise RuntimeError('illegal address\\nadvice')", 60, "crashed", "crashed: RuntimeError: illegal address$"),
        ("import os; os.kill(os.getpid(), 9)", 60, "crashed", "killed by SIGKILL"),
    ],
)
def test_a_candidates_hang_or_crash_stays_in_its_process(script, limit_s, outcome, detail, make_task, monkeypatch):
    with pytest.raises(CandidateFailed, match=detail) as failure:
        in_a_process(script, make_task(), monkeypatch, limit_s)
    assert failure.value.outcome == outcome


def test_a_request_to_stop_ends_a_candidate_and_its_children_and_is_no_crash(make_task, monkeypatch, tmp_path):
    started = tmp_path / "started"

    def stop_once_started():
        if started.exists():
            raise Stopped

    script = f"import os, time; os.fork(); open({str(started)!r}, 'w'); time.sleep(600)"
    with pytest.raises(Stopped):
        in_a_process(script, make_task(), monkeypatch, tick=stop_once_started)
    wait_until(lambda: not processes_mentioning(started), 20)
    with pytest.raises(Stopped):
        in_a_process(f"import os; os.kill(os.getpid(), {signal.SIGUSR2:d})", make_task(), monkeypatch)


def spoil_hidden_gradient(trainer):
    """The layer lies behind a BN scale that starts at zero."""
    trainer.network.block[0].weight.register_hook(lambda gradient: 0.7 * gradient)


def spoil_statistics(trainer):
    trainer.statistics.groups *= 2


def keep_first_batch(trainer):
    trainer.load_batch = lambda: None


def round_otherwise(trainer):
    trainer.network.stem.register_forward_pre_hook(lambda _, images: images[0] * (1 + 2**-9))


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (round_otherwise, None),
        (spoil_hidden_gradient, "the gradient of block.0 is off"),
        (spoil_statistics, "the statistics of stem.1 is off"),
        (keep_first_batch, "is off"),
    ],
)
def test_the_comparison_passes_other_rounding_in_bf16_and_finds_faults(plant, found, make_task):
    tried = Subject.of(make_task(), World())
    exact, stock, fast = (candidate.Candidate(task, CPU) for task in (tried.reference(), *[tried.candidate(())] * 2))
    assert len(stock.passes) == 2 and exact.compute.number_type == torch.float32
    plant(fast)
    values = [trainer.values() for trainer in (fast, stock, exact)]
    assert not torch.equal(*(torch.cat([each.flatten() for each in found.values()]) for found in values[:2]))
    fault = disagreement(*values)
    assert found in fault if found else fault is None


@pytest.mark.slow
def test_a_whole_trial_in_real_processes(make_task, monkeypatch):
    """On a CPU the path changes nothing. So it is right, and it is no faster than the gain that is asked for here."""
    monkeypatch.setattr(run, "MIN_GAIN", 0.999)
    monkeypatch.chdir(ROOT.anchor)
    (verdict,) = run.try_fast_paths(make_task(model="user_models:Classic", precision="float32"), CPU).verdicts
    assert (verdict.path, verdict.outcome) == (TRITON, "slower") and verdict.pass_s > 0
