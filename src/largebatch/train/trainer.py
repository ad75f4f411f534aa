"""One rank's model, data and optimizer: it takes a step, evaluates, and gives or takes its state."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from largebatch.data import draws
from largebatch.data.loader import Loader
from largebatch.data.pack import Split
from largebatch.errors import UserError
from largebatch.fast_paths import CUDA_GRAPHS
from largebatch.models.buffers import AveragedBuffers
from largebatch.models.build import seed_generators
from largebatch.models.probe import traits_of
from largebatch.models.running import RunningStatistics
from largebatch.optim.loss_scale import LossScale
from largebatch.optim.optimizer import Optimizer
from largebatch.placement import passes
from largebatch.pulse import Phase, Pulse
from largebatch.recipe import LARS, Conservative
from largebatch.schedule import learning_rate
from largebatch.sync.choice import combiner_for, data_parallel
from largebatch.sync.combiner import Turn
from largebatch.sync.late_exchange import LateExchange
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train import probes
from largebatch.train.checkpoint import on_cpu
from largebatch.train.classification import Classification
from largebatch.train.compute import choose, tune_process
from largebatch.train.graphs import GraphedPasses

if TYPE_CHECKING:
    from largebatch.train.detection import Detection

WARM_STEPS = 2  # in which kernels are compiled and chosen

Batch = Any  # the objective's arguments for one forward pass, as a named tuple


class Trainer:
    def __init__(self, task: Task, world: World, pulse: Pulse) -> None:
        spec = task.spec
        self.spec, self.world, self.pulse = spec, world, pulse
        tune_process(spec, task.placement, world.device)
        train = Split(task.pack, "train", spec.train_images)
        self.steps_per_epoch = len(train) // spec.batch
        self.total_steps = self.steps_per_epoch * spec.epochs
        self.steps_done = self._steps_here = 0
        self.data_wait_s = self.probing_s = 0.0
        self._rates, self._dense_rates = spec.rates, spec.dense_rates

        self.traits = traits_of(spec, train.header)
        self.compute = compute = choose(spec, task.placement, self.traits, world, self.total_steps)
        torch.set_num_threads(compute.threads)
        form = self.traits.form
        self.objective: Classification | Detection
        if spec.detects:
            from largebatch.train import detection  # torchvision takes seconds, which the small networks need not pay

            self.objective = detection.Detection(spec, task.pack, compute, world.device)
        else:
            self.objective = Classification(spec, task.pack, len(train.header.classes), form, compute, world.device)
        self._validate = self.objective.validation(world, pulse)
        self.network: nn.Module = self.objective.network
        self.statistics = RunningStatistics(self.objective.norm_layers, spec, world.size)
        self._own_buffers = None
        if isinstance(self.objective, Classification) and self.objective.own_buffers.members:
            self._own_buffers = AveragedBuffers(self.objective.own_buffers, spec, world.sum)
        self.optimizer, self.dense_optimizer = self._optimizers()
        self.optimizers = list(filter(None, (self.optimizer, self.dense_optimizer)))
        self.logs_layers = isinstance(spec.optimizer, LARS) and spec.sums_gradients
        self.samples: list[tuple[str, probes.Row]] = []  # each with its log's name, until the loop takes them
        self.loss_scale = LossScale(world.device) if compute.autocast_type == torch.float16 else None
        if compute.compile:
            torch._dynamo.config.suppress_errors = not spec.network  # an outside model may not compile
            self.objective.compile(dynamic=False)
        algorithm = task.placement.all_reduce
        self._graphs = GraphedPasses(self.network.parameters()) if CUDA_GRAPHS in compute.fast_paths else None
        if self._graphs or not spec.sums_gradients:
            # As DDP does, since a model may draw from a generator that we do not seed.
            world.share([*self.network.parameters(), *self.network.buffers()])
        self.combiner = combiner_for(spec.sync, task.placement, self.network, self.optimizers, world)
        self._parallel = self._late_exchange = None
        if world.connected and spec.sums_gradients and task.placement.parallel == "data" and not self._graphs:
            if self.traits.reentrant:
                self._late_exchange = data_parallel(
                    LateExchange(self.network), spec.sync, self.combiner, algorithm, True
                )
            else:
                unused = self.traits.unused_parameters
                self._parallel = data_parallel(self.objective, spec.sync, self.combiner, algorithm, unused)

        self.passes = passes(spec, world.rank, world.size, compute.micro_batch, task.placement.shares)
        between_updates = spec.parallel_groups * spec.group
        self._rounds = [list(parts) for _, parts in groupby(self.passes, lambda part: part.start // between_updates)]
        self._training = self.objective.training_batches(self.passes, lambda: range(self.steps_done, self.total_steps))
        self._batches: Iterator[Batch] | None = None
        groups = torch.arange(spec.groups, device=world.device)
        self._groups_of = {part: groups[part.start // spec.group : part.stop // spec.group] for part in self.passes}

    def _optimizers(self) -> tuple[Optimizer, Optimizer | None]:
        """The second is the dense layers', if they have a batch of their own."""
        settings, network, norms = self.spec.optimizer, self.network, self.traits.norm_parameters
        if not self.spec.dense_rates:
            return Optimizer(settings, network, norms=norms), None
        names = {name for name, _ in network.named_parameters()}
        dense = {name for name in names if isinstance(network.get_submodule(name.rpartition(".")[0]), nn.Linear)}
        if not dense or dense == names:
            raise UserError(
                f"dense_batch needs a model with both dense and other layers, and {self.spec.model} is none"
            )
        return Optimizer(settings, network, names - dense, norms), Optimizer(settings, network, dense)

    def must_meet(self) -> bool:
        """Whether the ranks wait for each other after the next step. While they warm up, the watchdog is patient."""
        in_epoch = self.steps_done % self.steps_per_epoch + 1
        return self._steps_here < WARM_STEPS or in_epoch % self.combiner.period == 0 or in_epoch == self.steps_per_epoch

    def rate(self, step: int) -> float:
        return learning_rate(self._rates, step, self.steps_per_epoch, self.spec.epochs)

    def step(self, meets: bool = True) -> Tensor:
        """One batch. Returns this rank's summed loss, its top-1 errors, and 1 if fp16 skipped the update.

        The ranks can evaluate or save only after a step that `meets`.
        """
        spec, step = self.spec, self.steps_done + 1
        if spec.noise_every and self.steps_done % spec.noise_every == 0:
            started = time.perf_counter()
            assert isinstance(self.objective, Classification) and isinstance(self._training, Loader)
            row = probes.noise_row(spec, step, self.objective, self._training.canvases, self.world, self.pulse)
            self.probing_s += time.perf_counter() - started
            self.samples.append(("noise", {"step": step, **row}))
        if until := spec.optimizer.weight_decay_epochs:
            for optimizer in self.optimizers:
                optimizer.decays = self.steps_done < round(until * self.steps_per_epoch)
        totals = torch.zeros(3, dtype=torch.float64, device=self.world.device)
        self.combiner.begin()
        if self._own_buffers:
            self._own_buffers.begin_step()
        if spec.conservative:
            self._update_conservatively(spec.conservative, totals)
        else:
            for parts in self._rounds:
                self._accumulate(parts, (self._next_batch() for _ in parts), totals)
                self._update_dense_layers()
            self._update(totals, meets=meets)
        self.steps_done += 1
        self._steps_here += 1
        if meets:
            self.samples += [("updates", row) for row in self.combiner.rows]
            self.combiner.rows.clear()
        if self._own_buffers:
            self._own_buffers.end_step()
        return totals

    def _accumulate(self, parts: list[range], batches: Iterator[Batch], totals: Tensor | None) -> None:
        """Add the gradient of these passes on all ranks. Without `totals`, logs and BN buffers leave them out."""
        for part in parts:
            self.pulse.beat(Phase.STARTING if self._steps_here < WARM_STEPS else Phase.STEPPING)
            work = partial(self._pass, part, part == parts[-1], totals is not None)
            inputs = (*next(batches), self._groups_of[part])
            loss, errors = self._graphs.run(work, inputs, part == parts[0]) if self._graphs else work(*inputs)
            if totals is not None:
                totals[0] += loss
                totals[1] += errors
        if self._late_exchange:
            self._late_exchange().backward()
        if self._graphs:
            self._graphs.hand_over(self.combiner.all_reduce, self.world.size)

    def _pass(self, part: range, last: bool, counts: bool, *inputs: Any) -> tuple[Tensor, Tensor]:
        """Forward and backward. The ranks combine their gradients in the `last` pass, and BN's buffers take in one
        that `counts`. The inputs are a batch's fields, and then the numbers of its BN groups."""
        spec, (*batch, groups) = self.spec, inputs
        # DDP averages over ranks, and the loss is the mean over the global batch (Goyal et al., remark 3).
        weight: Tensor | float = self.world.size / spec.batch
        if self.loss_scale:
            weight = weight * self.loss_scale.scale
        if self.traits.form.one_group:
            seed_generators(self._group_seed(part.start))
        with self._parallel.no_sync() if self._parallel and not last else nullcontext():
            loss, errors = (self._parallel or self.objective)(*batch)
            (loss * weight).backward()
        if counts:
            self.statistics.absorb(self.objective.context.statistics, groups, part == self.passes[0])
        if self._own_buffers:
            self._own_buffers.end_pass(part.start // spec.group, counts)
        return loss.detach(), errors

    def _update(self, totals: Tensor | None, adjust: Callable[[], None] = lambda: None, meets: bool = True) -> None:
        """`adjust` may change the true gradient. Without `totals`, the logs leave the update out."""
        skip = self.loss_scale.unscale(self.optimizer.gradients()) if self.loss_scale else None
        lr, step = self.rate(self.steps_done), self.steps_done + 1
        if totals is not None and skip is not None:
            totals[2] = skip
        if totals is not None and self.logs_layers and probes.samples_layers(step, self.total_steps):
            self.samples += [("layers", {"step": step, **row}) for row in probes.layer_rows(self.optimizer, lr)]
        adjust()
        in_epoch = self.steps_done % self.steps_per_epoch + 1
        self.combiner.update(Turn(step, lr, meets, in_epoch, in_epoch == self.steps_per_epoch, skip))
        self.optimizer.clear_gradients()

    def _update_dense_layers(self) -> None:
        """Krizhevsky's variable batch size (arXiv 1404.5997): they step after each round, on its mean gradient."""
        if self.dense_optimizer and self._dense_rates:
            torch._foreach_mul_(self.dense_optimizer.gradients(), len(self._rounds))
            lr = learning_rate(self._dense_rates, self.steps_done, self.steps_per_epoch, self.spec.epochs)
            self.dense_optimizer.step(lr)
            self.dense_optimizer.clear_gradients()

    def _update_conservatively(self, settings: Conservative, totals: Tensor) -> None:
        batches = [self._next_batch() for _ in self.passes]
        origins = [(weight, weight.detach().clone()) for weight in self.network.parameters()]

        def pull_back() -> None:
            for weight, origin in origins:
                if weight.grad is not None:
                    weight.grad.add_(weight.detach() - origin, alpha=settings.penalty)

        for logged in [totals, *[None] * (settings.updates - 1)]:
            self._accumulate(self.passes, iter(batches), logged)
            self._update(logged, pull_back)

    def _next_batch(self) -> Batch:
        started = time.perf_counter()
        self._batches = self._batches or iter(self._training)
        batch = next(self._batches)
        self.data_wait_s += time.perf_counter() - started
        return batch

    def _group_seed(self, position_in_step: int) -> int:
        epoch, step = divmod(self.steps_done, self.steps_per_epoch)
        position = step * self.spec.batch + position_in_step
        return int(draws.bits(self.spec.seed, draws.Stream.LAYERS, epoch, range(position, position + 1))[0, 0]) >> 32

    def _combine_statistics(self) -> None:
        self.world.average(self.statistics.shares(self.steps_done))

    def evaluate(self) -> dict[str, float]:
        """Each validation image is scored once, by one rank. All ranks must call it."""
        self._combine_statistics()
        self.network.eval()
        scores = self._validate()
        self.network.train()
        return scores

    def mark_start(self) -> None:
        """Take the present weights as those from which `distance_from_start` measures."""
        self._start = [each.detach().to("cpu", copy=True) for each in self.network.parameters()]

    def distance_from_start(self) -> float:
        pairs = zip(self.network.parameters(), self._start, strict=True)
        return float(torch.stack([(now.detach() - start.to(now.device)).norm() for now, start in pairs]).norm())

    def weights_are_finite(self) -> bool:
        return bool(torch.stack([each.isfinite().all() for each in self.network.parameters()]).all())

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's is whole, and fit for any placement. All ranks must call it."""
        self._combine_statistics()
        self.combiner.settle()
        goes_on = self.spec.workers and self.steps_done < self.total_steps
        return {
            "step": self.steps_done,
            "model": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "dense_optimizer": self.dense_optimizer and self.dense_optimizer.state_dict(),
            "workers": self.world.collect(on_cpu(self.combiner.own_state())) if goes_on else None,
            "loss_scale": self.loss_scale.state if self.loss_scale else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps_done, self._batches = saved["step"], None
        self.network.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        if saved.get("workers"):
            self.combiner.load_own_state(saved["workers"][self.world.rank])
        if self.dense_optimizer:
            self.dense_optimizer.load_state_dict(saved["dense_optimizer"])
        if self.loss_scale and saved["loss_scale"] is not None:
            self.loss_scale.state.copy_(saved["loss_scale"])
