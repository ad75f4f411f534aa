"""Trying an outside model on a few random images, to learn how it must be run."""

import itertools
import pickle
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from largebatch.catalogue import Footprint
from largebatch.data.header import Header
from largebatch.errors import UserError
from largebatch.models.attributes import Values, attributes_of, differing
from largebatch.models.buffers import UPDATE_COUNT, Buffers
from largebatch.models.build import IMAGENET_NETWORKS, Form, Model, build_model, logits_of, seed_generators
from largebatch.models.failures import MODEL_ERRORS, describe_error, is_models_own
from largebatch.models.norm_parameters import norm_parameters
from largebatch.spec import RunSpec

GROUP = 3
LOSS_SCALE = 2.0**20  # a power of two, which changes no rounding
REMOVE_STATE = (
    "Each rank makes its own passes, so the result would depend on the ranks and the micro-batch. Keep running "
    "statistics in float buffers (register_buffer), draw from torch's global generator, and replace a count of calls "
    "by a constant in model_args, which a later run with this one as its parent can change."
)


@dataclass(frozen=True)
class Traits:
    form: Form
    footprint: Footprint
    unused_parameters: bool = False  # whether some may get no gradient
    reentrant: bool = False  # whether it has a reentrant checkpoint
    norm_parameters: frozenset[str] = frozenset()  # of the user's own normalisation layers


def traits_of(spec: RunSpec, header: Header) -> Traits:
    transform = spec.transform
    channels = max(header.channels, len(transform.mean or ()), len(transform.std))
    if spec.network:
        form = Form(3 if spec.model in IMAGENET_NETWORKS or spec.detects else channels, one_group=spec.detects)
        return Traits(form, spec.network.footprint(transform.image_size, spec.arguments))
    failures: dict[int, Exception] = {}
    # Grey images are repeated for a model that wants colour. Code that calls `view` may need the plain layout.
    counts = [header.channels] if header.features else sorted({channels, 3}) if spec.own_model else [3]
    for count, channels_last in itertools.product(counts, (True, False)):
        try:
            return probe(spec, len(header.classes), Form(count, channels_last))
        except MODEL_ERRORS as error:
            failures[count] = error
    side = transform.image_size
    heading = "fails on its input; check image_size and model_args"
    if any(map(is_models_own, failures.values())):
        heading = "raised an error of its own"
    lines = [f"{count} x {side} x {side}: {describe_error(error)}" for count, error in failures.items()]
    raise UserError("\n  ".join([f"model: {spec.model} {heading}:", *lines]))


def probe(spec: RunSpec, classes: int, form: Form) -> Traits:
    """Many groups may share a pass only if a group's output is the same wherever it stands in it."""
    alone_form = replace(form, one_group=True)
    alone = _Trial(spec, classes, alone_form)
    if spec.own_model:
        _require_real_parameters(alone)
        _require_no_memory(alone, _Trial(spec, classes, alone_form))
        alone.require_averageable_buffers()
    footprint, unused, reentrant = alone.measure()
    if reentrant and (spec.noise_every or spec.adversarial):
        raise UserError(
            f"model: {spec.model} has a reentrant checkpoint, through which adversarial training and the noise "
            "samples of a sweep cannot take a gradient. Call checkpoint with use_reentrant=False."
        )
    alone.require_steady_evaluation()
    if spec.own_model and form.channels_last and not alone.ignores_layout():
        raise RuntimeError("its output depends on the memory layout")
    norms = norm_parameters(alone.model.network, lambda: alone.forward(0)) if spec.own_model else frozenset()
    try:
        independent = _Trial(spec, classes, form).groups_are_independent()
    except RuntimeError:  # such as a dropout whose input is not a whole number of elements per image
        independent = False
    # A model that draws may skip layers, and the user's own may choose them by its input.
    unused = unused or not independent or spec.own_model
    return Traits(replace(form, one_group=not independent), footprint, unused, reentrant, norms)


def _require_real_parameters(trial: "_Trial") -> None:
    for name, parameter in trial.model.network.named_parameters():
        if parameter.is_complex():
            raise UserError(
                f"model: in {trial.spec.model}, the parameter {name!r} is complex, and the optimizers take real ones. "
                "Store torch.view_as_real of it, and call torch.view_as_complex in forward."
            )


def _require_no_memory(fresh: "_Trial", used: "_Trial") -> None:
    """A copy that has made other passes first must give the same outputs, and be left in the same state."""
    name = fresh.spec.model
    used.model.network.load_state_dict(fresh.model.network.state_dict())
    used.images = fresh.images
    before = attributes_of(used.model.network)
    fresh_outputs, fresh_gradients = fresh.train_and_evaluate(1, loss_scale=1)
    fresh_state = attributes_of(fresh.model.network)
    used.train_and_evaluate(2, loss_scale=1)
    used_outputs, used_gradients = used.train_and_evaluate(1, LOSS_SCALE)
    used_state = attributes_of(used.model.network)
    if remembered := differing(before, used_state) & differing(fresh_state, used_state):
        raise UserError(f"model: {name} keeps {min(remembered)!r} from one forward pass to the next. {REMOVE_STATE}")
    if differing(fresh_outputs, used_outputs):
        raise UserError(f"model: {name} gives other outputs after earlier forward passes. {REMOVE_STATE}")
    if bent := [each for each, value in fresh_gradients.items() if not _agree(value, used_gradients[each])]:
        raise UserError(
            f"model: in {name}, the gradient of {bent[0]!r} is not proportional to the loss, as with a hook that "
            "clips it. Each rank has only a share of the gradient, so the result would depend on the ranks. Remove "
            "the hook, and set clip_norm under [optimizer]."
        )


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
        for layer in self.model.network.modules():
            if isinstance(layer, _NormBase):  # tiny groups would amplify rounding
                layer.eps = 1e-2

    def forward(self, *groups: int) -> Tensor:
        keys = torch.cat([torch.arange(self.group) + group * self.group for group in groups])
        self.model.context.begin(keys)
        layout = torch.channels_last if self.form.channels_last else torch.contiguous_format
        logits: Tensor = logits_of(self.model.network(self.images[keys].clone(memory_format=layout)), self.classes)
        if (shape := getattr(logits, "shape", None)) != (len(keys), self.classes):
            found = f"shape {tuple(shape)}" if shape is not None else f"a {type(logits).__name__}"
            if isinstance(logits, Mapping):
                found += f' of {", ".join(map(repr, logits))}. Put them under the key "logits"'
            raise UserError(
                f"model: for {len(keys)} images and num_classes = {self.classes}, {self.spec.model} should "
                f"return logits of shape {(len(keys), self.classes)}, and returned {found}"
            )
        return logits

    def train_and_evaluate(self, group: int, loss_scale: float) -> tuple[Values, dict[str, Tensor]]:
        """The outputs in both modes, and the gradients. The draws are always the same, and the buffers are put back."""
        network = self.model.network
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise UserError(f"model: {self.spec.model} has no parameter to train")
        seed_generators(0)
        with Buffers(network).preserved():
            logits = self.forward(group)
            if logits.requires_grad:
                (loss_scale * logits.square().sum()).backward()
            network.eval()
            with torch.no_grad():
                outputs: Values = {"training": logits.detach(), "evaluation": self.forward(group)}
        gradients = {name: each.grad / loss_scale for name, each in network.named_parameters() if each.grad is not None}
        network.train().zero_grad()
        return outputs, gradients

    def require_averageable_buffers(self) -> None:
        """The mean over the groups suits running statistics. A count grows by the same amount whatever the images."""
        buffers = Buffers(self.model.network)
        values = [buffers.read()]
        for group in (0, 1):
            self.forward(group)
            values.append(buffers.read())
        first, second = (change.split(buffers.sizes) for change in torch.stack(values).diff(dim=0).nan_to_num())
        for buffer, change, next_change in zip(buffers.members, first, second, strict=True):
            if buffer.attribute == UPDATE_COUNT or isinstance(buffer.owner, _NormBase) or not change.any():
                continue
            if torch.allclose(change, next_change, atol=0):
                raise UserError(f"model: {self.spec.model} counts in its buffer {buffer.name!r}. {REMOVE_STATE}")
            if self.spec.bn_update == "per-group" and self.spec.groups > 1:
                raise UserError(
                    f'model: bn_update = "per-group" needs to know the momentum of {buffer.name!r}, which is in none '
                    'of torch\'s BN layers or their subclasses. Use bn_update = "per-step".'
                )

    def measure(self) -> tuple[Footprint, bool, bool]:
        """The model's size, whether some parameters get no gradient, and whether it has a reentrant checkpoint."""
        network = self.model.network
        saved: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            logits = self.forward(0)
        logits.sum().backward()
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
        buffers = Buffers(self.model.network.eval())
        before = buffers.read()
        if not _agree(self.forward(0, 1)[: self.group], self.forward(2, 1, 0)[-self.group :]):
            raise UserError(
                f"model: in evaluation, {self.spec.model} gives one image different outputs, so its score would "
                "depend on the micro-batch. Look for F.dropout without training=self.training, or BN with "
                "track_running_stats=False."
            )
        if buffers.differ_from(before):
            raise UserError(
                f"model: {self.spec.model} changes its buffers in evaluation, where each rank sees other images. "
                "Update them only if self.training."
            )

    @torch.no_grad()
    def ignores_layout(self) -> bool:
        """In evaluation. Code that calls `as_strided` may run on channels-last tensors, and read other values."""
        outputs = self.forward(0)
        self.model.network.to(memory_format=torch.contiguous_format)
        self.form = replace(self.form, channels_last=False)
        return _agree(outputs, self.forward(0))

    def groups_are_independent(self) -> bool:
        """Whether ghost BN and keyed dropout stand for all that the model draws, mixes and updates."""
        context, buffers = self.model.context, Buffers(self.model.network)
        states, values = _generator_states(), buffers.read()
        first = self.forward(0, 1)
        masks = context.masks_drawn
        first.sum().backward()
        drew = states != _generator_states() or masks != context.masks_drawn  # the latter in a recomputation
        normalised = [layer for layer, _ in context.statistics]
        if drew or context.momentum_changed or len(set(normalised)) < len(normalised) or buffers.differ_from(values):
            return False
        with torch.no_grad():
            return _agree(first[: self.group], self.forward(2, 1, 0)[-self.group :])
