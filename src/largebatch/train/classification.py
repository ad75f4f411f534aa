"""The classification task: from uint8 canvases to a summed loss and counts of errors."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from largebatch.data.finish import Finish
from largebatch.data.loader import Canvases, Loader, evaluation_orders, training_orders
from largebatch.data.pack import Split
from largebatch.models.buffers import Buffers
from largebatch.models.build import Form, build_model, logits_of
from largebatch.models.pool_ties import FirstWinsTies
from largebatch.placement import split_evenly
from largebatch.pulse import Pulse
from largebatch.spec import RunSpec
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.checkpoint import final_weights
from largebatch.train.compute import Compute
from largebatch.train.logs import METRIC_COLUMNS


class Classification(nn.Module):
    """One module from pixels to loss, so that torch.compile sees all of it."""

    columns = METRIC_COLUMNS
    results = ("val_top1_error", "val_top5_error")  # of the last epoch, for result.json

    def __init__(
        self, spec: RunSpec, pack: Path, classes: int, form: Form, compute: Compute, device: torch.device
    ) -> None:
        super().__init__()
        self.spec, self.pack, self.classes, self.compute, self.device = spec, pack, classes, compute, device
        model = build_model(spec, classes, form, compute.fast_paths)
        self.network, self.context, self.norm_layers = model.network, model.context, model.norm_layers
        self.finish = Finish(spec.transform, pack, form.channels, form.channels_last)
        self.autocast_type = compute.autocast_type
        self.logistic, self.adversarial = spec.loss == "logistic", spec.adversarial
        self.unscored: Tensor | None = None
        # Unlike `to` with a type, these leave complex buffers complex.
        (self.double() if compute.weight_type == torch.float64 else self.float()).to(device)
        # Those that the model may update for itself. Ghost BN updates none in a forward pass.
        self.own_buffers = Buffers(self.network if form.one_group else nn.Identity())

    def load_start(self, task: Task) -> None:
        for parent in task.parents:
            self.network.load_state_dict(final_weights(parent))

    def training_batches(self, passes: list[range], steps: Callable[[], range]) -> Loader:
        """`steps` says, whenever an iteration begins, which steps are left."""
        spec, split = self.spec, Split(self.pack, "train", self.spec.train_images)
        return Loader(
            Canvases(split, spec.transform),
            lambda: training_orders(spec, len(split), passes, steps()),
            self.device,
            training=True,
            workers=self.compute.loader_workers,
        )

    def validation(self, world: World, pulse: Pulse) -> Callable[[], dict[str, float]]:
        """A function that scores the present weights. All ranks must call it."""
        spec, compute, split = self.spec, self.compute, Split(self.pack, "val", self.spec.val_images)
        if spec.data_set.scored_on_val_classes:
            self.score_only(torch.tensor(Split(self.pack, "val").labels, device=self.device), self.classes)
        orders = evaluation_orders(split_evenly(range(len(split)), world.size)[world.rank], compute.micro_batch)
        batches = Loader(Canvases(split, spec.transform), lambda: orders, self.device, False, compute.loader_workers)

        def scores() -> dict[str, float]:
            totals = torch.zeros(4, dtype=torch.float64, device=self.device)
            for batch in batches:
                pulse.beat()
                totals += self.score(self.predict(batch.canvases), batch.labels)
            count, loss, top1, top5 = world.read_sum(totals)
            return {
                "val_loss": loss / count,
                "val_top1_error": 100 * top1 / count,
                "val_top5_error": 100 * top5 / count,
                "val_count": round(count),
            }

        return scores

    def logits(self, canvases: Tensor, shifts: Tensor | None) -> Tensor:
        return self._logits_of(self.finish(canvases, shifts))

    def _logits_of(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self.autocast_type, enabled=self.autocast_type is not None):
            logits: Tensor = logits_of(self.network(images), self.classes)
        return logits.to(images.dtype)

    def forward(self, canvases: Tensor, labels: Tensor, shifts: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the losses, and the number of top-1 errors."""
        self.context.begin(keys)
        images = self.finish(canvases, shifts)
        logits = self._logits_for_slope(images) if self.adversarial else self._logits_of(images)
        loss = self.losses(logits, labels).sum()
        if self.adversarial:
            loss = (loss + self._adversarial_loss(images, labels, loss, self.adversarial)) / 2
        return loss, (logits.argmax(1) != labels).sum()

    def _logits_for_slope(self, images: Tensor) -> Tensor:
        with FirstWinsTies() if self.spec.settles_ties else nullcontext():
            return self._logits_of(images.requires_grad_().clone())

    def _adversarial_loss(self, images: Tensor, labels: Tensor, loss: Tensor, distance: float) -> Tensor:
        """The fast gradient sign method (Goodfellow, Shlens and Szegedy 2015). BN's buffers see only clean images."""
        (slope,) = torch.autograd.grad(loss, images, retain_graph=True)
        clean = len(self.context.statistics)
        moved = images.detach() + slope.sign() * (255 * distance * self.finish.inverse_std[:, None, None])
        with self.own_buffers.preserved():
            logits = self._logits_of(moved)
        del self.context.statistics[clean:]
        return self.losses(logits, labels).sum()

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One for each image. Logistic outputs are independent, and their losses add up."""
        if self.logistic:
            return nn.functional.softplus(logits).sum(1) - logits.gather(1, labels[:, None])[:, 0]
        return nn.functional.cross_entropy(logits, labels, reduction="none")

    @torch.no_grad()
    def predict(self, canvases: Tensor) -> Tensor:
        """The logits in evaluation, where the classes that are not scored cannot win."""
        # A model that calls `squeeze` fails on a single image.
        logits = self.logits(canvases.expand(2, -1, -1, -1) if len(canvases) == 1 else canvases, None)[: len(canvases)]
        return logits if self.unscored is None else logits.masked_fill(self.unscored, torch.finfo(logits.dtype).min)

    def score_only(self, labels: Tensor, classes: int) -> None:
        self.unscored = torch.bincount(labels, minlength=classes) == 0

    def score(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Sums over the images, in float64: their number, loss, top-1 errors, top-5 errors."""
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        hits &= logits.isfinite().all(1, keepdim=True)
        losses = self.losses(logits, labels).double()
        return torch.stack([torch.ones_like(losses), losses, (~hits[:, 0]).double(), (~hits.any(1)).double()]).sum(1)
