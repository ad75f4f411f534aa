"""The training loop: resume, step, log, evaluate, save, and stop."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

from largebatch.methods import AsynchronousServer
from largebatch.pins.start import require_same_pack
from largebatch.pulse import Phase, Pulse
from largebatch.store import read_rows
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train import checkpoint, compile_cache
from largebatch.train.attempt import Attempt
from largebatch.train.logs import SAMPLE_COLUMNS, STEP_COLUMNS, CsvLog, logs_step
from largebatch.train.reports import Report, Reports
from largebatch.train.trainer import WARM_STEPS, Trainer

Outcome = Literal["finished", "diverged", "paused", "stopped"]

FLUSH_S = 2.0


@dataclass
class EpochTotals:
    loss_sum: float = 0.0
    errors: float = 0.0
    skipped_steps: int = 0
    train_s: float = 0.0
    data_wait_s: float = 0.0


def train(task: Task, world: World, pulse: Pulse, launch: Mapping[str, Any] | None = None) -> Outcome:
    """Train until the run ends, `task.stop_after` is reached, or any rank is asked to stop.

    `launch` is what the launcher adds to the attempt's record.
    """
    loop = Loop(task, Trainer(task, world, pulse), launch or {})
    try:
        outcome = loop.run()
        pulse.beat(Phase.STARTING)
        loop.checkpoints.wait()
    except Exception:
        pulse.beat(Phase.STARTING)
        with suppress(Exception):  # the first error is the one to report
            loop.checkpoints.wait()
        with suppress(OSError):  # the disk may be the cause
            loop.attempt.end("failed")
        raise
    loop.attempt.end(outcome)
    if world.leader and outcome in ("finished", "diverged"):
        loop.write_result(outcome)
    world.gather(None)  # no rank leaves, and so ends the job, before all is on disk
    return outcome


class Loop:
    def __init__(self, task: Task, trainer: Trainer, launch: Mapping[str, Any]) -> None:
        self.task, self.trainer = task, trainer
        self.leader = trainer.world.leader
        self.epoch = EpochTotals()
        self._resume()
        self.attempt = Attempt(task, trainer, launch)
        self.last_reported = trainer.steps_done
        if self.leader:
            self.steps_log = CsvLog(task.run.steps_csv, STEP_COLUMNS, trainer.steps_done)
            self.metrics_log = CsvLog(task.run.metrics_csv, trainer.objective.columns, trainer.steps_done)
            asynchronous = isinstance(task.spec.sync, AsynchronousServer)
            kept = {"layers": trainer.logs_layers, "noise": task.spec.noise_every, "updates": asynchronous}
            self.sample_logs = {
                name: CsvLog(task.run.log(name), columns, trainer.steps_done)
                for name, columns in SAMPLE_COLUMNS.items()
                if kept[name]
            }
        self.flush_due = time.monotonic()
        self.checkpoints = checkpoint.Writer(task.run)

    def _resume(self) -> None:
        run = self.task.run
        if self.leader and self.task.site.checkpoint_folder:
            checkpoint.use_scratch(run, self.task.site.checkpoint_folder)
        if self.trainer.compute.compile:
            compile_cache.restore(run)
        self.trainer.objective.load_start(self.task)
        self.trainer.mark_start()
        path = self.trainer.world.gather(checkpoint.newest_whole(run) if self.leader else None)[0]
        if path:
            saved = checkpoint.load(run, path)
            self.trainer.load_state_dict(saved)
            self.epoch = EpochTotals(**saved["epoch_totals"])

    def run(self) -> Outcome:
        trainer, reports = self.trainer, Reports(self.trainer.world)
        last_step = min(trainer.total_steps, self.task.stop_after or trainer.total_steps)
        warm_step = trainer.steps_done + WARM_STEPS
        while trainer.steps_done < last_step:
            started, waited = time.perf_counter() - trainer.probing_s, trainer.data_wait_s
            step = trainer.steps_done + 1
            epoch_ends = step % trainer.steps_per_epoch == 0
            save = step == last_step or step % (self.task.checkpoint_steps or math.inf) == 0
            # A detector's validation may outlast the warning of a time limit.
            save = save or (self.task.spec.detects and (step + 1) % trainer.steps_per_epoch == 0)
            meets = save or trainer.must_meet()
            totals = trainer.step(meets)
            if step == warm_step and self.leader and trainer.compute.compile:
                compile_cache.keep(self.task.run)
            for name, row in trainer.samples if self.leader else ():
                self.sample_logs[name].add(row)
            trainer.samples.clear()
            save_due = self.leader and self.checkpoints.is_due()
            reports.send(step, totals, trainer.pulse.stop_requested, save_due, hold=not meets)
            received = reports.receive(everything=epoch_ends or save or trainer.combiner.period > 1) if meets else []
            self.epoch.train_s += time.perf_counter() - trainer.probing_s - started
            self.epoch.data_wait_s += trainer.data_wait_s - waited
            if not all(map(self._record, received)) or (epoch_ends and not self._end_epoch()):
                return "diverged"
            stop = any(report.stop for report in received)
            if save or stop or any(report.save for report in received):
                self._save(in_background=not (save or stop))
            if stop and step < last_step:
                return "stopped"
        return "finished" if trainer.steps_done == trainer.total_steps else "paused"

    def _record(self, report: Report) -> bool:
        """Log a step. Returns whether its loss is finite."""
        self.last_reported = report.step
        self.epoch.loss_sum += report.loss_sum
        self.epoch.errors += report.errors
        self.epoch.skipped_steps += report.skipped
        loss = report.loss_sum / self.task.spec.batch
        if self.leader and (logs_step(report.step, self.trainer.total_steps) or not math.isfinite(loss)):
            lr = self.trainer.rate(report.step - 1)
            self.steps_log.add({"step": report.step, "lr": lr, "loss": loss, "skipped": int(report.skipped)})
            if time.monotonic() > self.flush_due:
                self._flush()
        return math.isfinite(loss)

    def _end_epoch(self) -> bool:
        """Evaluate and log. Returns whether the weights are finite."""
        trainer, totals = self.trainer, self.epoch
        if not trainer.weights_are_finite():
            return False
        images = trainer.steps_per_epoch * self.task.spec.batch
        scores = trainer.evaluate()
        require_same_pack(self.task)  # each split is opened when it is first needed
        row = scores | {
            "epoch": trainer.steps_done // trainer.steps_per_epoch,
            "step": trainer.steps_done,
            "lr": trainer.rate(trainer.steps_done - 1),
            "train_loss": totals.loss_sum / images,
            "train_top1_error": 100 * totals.errors / images,
            "images_per_s": round(images / totals.train_s, 2),
            "data_wait_s": round(totals.data_wait_s, 3),
            "train_s": round(totals.train_s, 3),
            "ranks": trainer.world.size,
            "skipped_steps": totals.skipped_steps,
            "distance": trainer.distance_from_start(),
        }
        self.epoch = EpochTotals()
        if self.leader:
            self.metrics_log.add({name: row[name] for name in self.metrics_log.columns if name in row})
            self._flush()
        return True

    def _flush(self, durable: bool = False) -> None:
        for log in (self.steps_log, self.metrics_log, *self.sample_logs.values()):
            log.flush(durable)
        self.flush_due = time.monotonic() + FLUSH_S

    def _save(self, in_background: bool) -> None:
        self.trainer.pulse.beat(Phase.STARTING)
        require_same_pack(self.task)
        state = self.trainer.state_dict() | {"epoch_totals": asdict(self.epoch)}
        if self.leader and self.trainer.weights_are_finite():  # else the last good checkpoint stays
            self._flush(durable=True)  # a checkpoint must never be ahead of the logs
            self.checkpoints.start(state)
            self.attempt.still_running()
        if not in_background:
            self.checkpoints.wait()
        self.trainer.world.gather(None)  # the others wait here, where the watchdog allows for a slow disk

    def write_result(self, state: str) -> None:
        run = self.task.run
        self._flush(durable=True)
        checkpoint.keep_only_newest(run)
        compile_cache.path_of(run).unlink(missing_ok=True)
        epochs = read_rows(run.metrics_csv)
        result = {"state": state, "steps": self.last_reported, "epochs": len(epochs)}
        if state == "finished":
            result |= {name: float(epochs[-1][name]) for name in self.trainer.objective.results if epochs[-1][name]}
            result["val_count"] = int(epochs[-1]["val_count"])
        run.finish(result)
