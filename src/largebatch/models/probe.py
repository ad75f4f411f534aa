"""Trying an outside model on a few random images, to learn how it must be run."""

import itertools
import pickle
import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from largebatch.catalogue import Footprint
from largebatch.data.header import Header
from largebatch.errors import UserError
from largebatch.models.build import IMAGENET_NETWORKS, Form, Model, build_model, logits_of
from largebatch.spec import RunSpec

GROUP = 3


@dataclass(frozen=True)
class Traits:
    form: Form
    footprint: Footprint
    unused_parameters: bool = False


def traits_of(spec: RunSpec, header: Header) -> Traits:
    transform = spec.transform
    channels = max(header.channels, len(transform.mean or ()), len(transform.std))
    if spec.network:
        form = Form(3 if spec.model in IMAGENET_NETWORKS or spec.detects else channels, one_group=spec.detects)
        return Traits(form, spec.network.footprint(transform.image_size))
    failures = []
    # Grey images are repeated for a model that wants colour. Code that calls `view` may need the plain layout.
    counts = [header.channels] if header.features else sorted({channels, 3}) if spec.own_model else [3]
    for count, channels_last in itertools.product(counts, (True, False)):
        try:
            return probe(spec, len(header.classes), Form(count, channels_last))
        except (RuntimeError, ValueError, IndexError, AssertionError, TypeError) as error:
            if not channels_last:
                failures.append(f"{count} x {transform.image_size} x {transform.image_size}: {error}")
    raise UserError(
        "\n  ".join([f"model: {spec.model} fails on its input; check image_size and model_args:", *failures])
    )


def probe(spec: RunSpec, classes: int, form: Form) -> Traits:
    """Many groups may share a pass only if a group's output is the same wherever it stands in it."""
    alone = _Trial(spec, classes, replace(form, one_group=True))
    footprint, unused, reentrant = alone.measure()
    if reentrant and (spec.noise_every or spec.adversarial):
        raise UserError(
            f"model: {spec.model} has a reentrant checkpoint, through which adversarial training and the noise "
            "samples of a sweep cannot take a gradient. Call checkpoint with use_reentrant=False."
        )
    alone.require_steady_evaluation()
    try:
        independent = _Trial(spec, classes, form).groups_are_independent()
    except RuntimeError:  # such as a dropout whose input is not a whole number of elements per image
        independent = False
    # A model that draws may skip layers. DDP's search for their parameters breaks on a reentrant checkpoint.
    return Traits(replace(form, one_group=not independent), footprint, unused or not (independent or reentrant))


def _generator_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))


def _has_reentrant_checkpoint(output: Tensor) -> bool:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


def _agree(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=0, atol=1e-4 * float(one.nan_to_num().abs().max()), equal_nan=True)


class _Trial:
    """A throw-away copy of the model."""

    def __init__(self, spec: RunSpec, classes: int, form: Form) -> None:
        self.spec, self.classes, self.form = spec, classes, form
        self.model: Model = build_model(spec, classes, form)
        self.model.context.group = self.group = min(spec.group, GROUP)
        side = spec.transform.image_size
        self.images = torch.randn(3 * self.group, form.channels, side, side)
        with torch.no_grad():
            for parameter in self.model.network.parameters():  # a layer that starts at zero would hide all before it
                parameter.add_(
                    torch.randn_like(parameter), alpha=0.5 if parameter.dim() == 1 and not parameter.any() else 1e-3
                )
        for layer, _ in self.model.norm_layers:  # tiny groups would amplify rounding
            layer.eps = 1e-2

    def forward(self, *groups: int) -> Tensor:
        keys = torch.cat([torch.arange(self.group) + group * self.group for group in groups])
        self.model.context.begin(keys)
        layout = torch.channels_last if self.form.channels_last else torch.contiguous_format
        logits = logits_of(self.model.network(self.images[keys].clone(memory_format=layout)))
        if (shape := getattr(logits, "shape", None)) != (len(keys), self.classes):
            found = f"shape {tuple(shape)}" if shape is not None else f"a {type(logits).__name__}"
            raise UserError(
                f"model: for {len(keys)} images and num_classes = {self.classes}, {self.spec.model} should "
                f"return logits of shape {(len(keys), self.classes)}, and returned {found}"
            )
        return logits

    def measure(self) -> tuple[Footprint, bool, bool]:
        """The model's size, whether some parameters get no gradient, and whether it has a reentrant checkpoint."""
        network = self.model.network
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise UserError(f"model: {self.spec.model} has no parameter to train")
        norm_buffers = {id(buffer) for layer, _ in self.model.norm_layers for buffer in layer.buffers()}
        before = {name: each.clone() for name, each in network.named_buffers() if id(each) not in norm_buffers}
        saved: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            logits = self.forward(0)
        logits.sum().backward()
        for name, buffer in before.items():
            if not torch.equal(buffer, network.get_buffer(name)):
                raise UserError(
                    f"model: {self.spec.model} changes its buffer {name!r} in the forward pass, so its result "
                    "would depend on the number of ranks. Only torch's BatchNorm layers may do that."
                )
        for parameter in network.parameters():
            saved.pop(parameter.untyped_storage().data_ptr(), None)
        footprint = Footprint(
            sum(each.numel() for each in network.parameters()),
            sum(saved.values()) // 4 // self.group + 1,
            3 * self._forward_flops(),
        )
        unused = any(each.requires_grad and each.grad is None for each in network.parameters())
        return footprint, unused, _has_reentrant_checkpoint(logits)

    def _forward_flops(self) -> int:
        """Of the convolution and dense modules, per image."""
        counts = []
        for module in self.model.network.modules():
            if isinstance(module, _ConvNd | nn.Linear):
                module.register_forward_hook(
                    lambda layer, _, output: counts.append(2 * output.numel() * layer.weight[0].numel())
                )
        with torch.no_grad():
            self.forward(0)
        return int(sum(counts)) // self.group

    @torch.no_grad()
    def require_steady_evaluation(self) -> None:
        self.model.network.eval()
        if not _agree(self.forward(0, 1)[: self.group], self.forward(2, 0)[self.group :]):
            raise UserError(
                f"model: in evaluation, {self.spec.model} gives one image different outputs, so its score would "
                "depend on the micro-batch. Look for F.dropout without training=self.training, or BN with "
                "track_running_stats=False."
            )

    def groups_are_independent(self) -> bool:
        states = _generator_states()
        first = self.forward(0, 1)
        masks = self.model.context.masks_drawn
        first.sum().backward()
        if states != _generator_states() or masks != self.model.context.masks_drawn:  # drew, or recomputed a mask
            return False
        with torch.no_grad():
            return _agree(first[: self.group], self.forward(2, 0)[self.group :])
