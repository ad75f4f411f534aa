"""The classification task: from uint8 canvases to a summed loss and counts of errors."""

import torch
from torch import Tensor, nn

from largebatch.data.finish import Finish
from largebatch.models.build import Model, logits_of


class Classification(nn.Module):
    """One module from pixels to loss, so that torch.compile sees all of it."""

    def __init__(self, model: Model, finish: Finish, autocast_type: torch.dtype | None) -> None:
        super().__init__()
        self.network, self.context, self.finish = model.network, model.context, finish
        self.autocast_type = autocast_type
        self.unscored: Tensor | None = None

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
    def predict(self, canvases: Tensor) -> Tensor:
        """The logits in evaluation, where the classes that are not scored cannot win."""
        # A model that calls `squeeze` fails on a single image.
        logits = self.logits(canvases.expand(2, -1, -1, -1) if len(canvases) == 1 else canvases, None)[: len(canvases)]
        return logits if self.unscored is None else logits.masked_fill(self.unscored, torch.finfo(logits.dtype).min)

    def score_only(self, labels: Tensor, classes: int) -> None:
        self.unscored = torch.bincount(labels, minlength=classes) == 0

    @staticmethod
    def score(logits: Tensor, labels: Tensor) -> Tensor:
        """Sums over the images, in float64: their number, loss, top-1 errors, top-5 errors."""
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        hits &= logits.isfinite().all(1, keepdim=True)
        losses = nn.functional.cross_entropy(logits, labels, reduction="none").double()
        return torch.stack([torch.ones_like(losses), losses, (~hits[:, 0]).double(), (~hits.any(1)).double()]).sum(1)
