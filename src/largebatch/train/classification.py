"""The classification task: from uint8 canvases to a summed loss and counts of errors."""

import torch
from torch import Tensor, nn

from largebatch.data.finish import Finish
from largebatch.data.loader import Batch
from largebatch.models.build import Model, logits_of


class Classification(nn.Module):
    """One module from pixels to loss, so that torch.compile sees all of it."""

    def __init__(self, model: Model, finish: Finish, autocast_type: torch.dtype | None) -> None:
        super().__init__()
        self.network, self.context, self.finish = model.network, model.context, finish
        self.autocast_type = autocast_type

    def logits(self, canvases: Tensor, shifts: Tensor | None) -> Tensor:
        images = self.finish(canvases, shifts)
        with torch.autocast(images.device.type, self.autocast_type, enabled=self.autocast_type is not None):
            return logits_of(self.network(images)).to(images.dtype)

    def forward(self, canvases: Tensor, labels: Tensor, shifts: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the losses, and the number of top-1 errors."""
        self.context.begin(keys)
        logits = self.logits(canvases, shifts)
        return nn.functional.cross_entropy(logits, labels, reduction="sum"), (logits.argmax(1) != labels).sum()

    @torch.no_grad()
    def score(self, batch: Batch) -> Tensor:
        """Sums over the batch, in float64: images, loss, top-1 errors, top-5 errors."""
        # A model that calls `squeeze` fails on a single image.
        canvases = batch.canvases.expand(2, -1, -1, -1) if len(batch.labels) == 1 else batch.canvases
        logits = self.logits(canvases, None)[: len(batch.labels)]
        hits = logits.topk(min(5, logits.shape[1])).indices == batch.labels[:, None]
        hits &= logits.isfinite().all(1, keepdim=True)
        losses = nn.functional.cross_entropy(logits, batch.labels, reduction="none").double()
        return torch.stack([torch.ones_like(losses), losses, (~hits[:, 0]).double(), (~hits.any(1)).double()]).sum(1)
