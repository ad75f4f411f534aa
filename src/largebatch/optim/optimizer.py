"""SGD, LARS and Adam on torch's fused kernels. An update reads no value back from the device.

With d = g + weight_decay * w, and the rate outside the buffer (torch; Goyal et al., equation 9):
    u <- m u + d;  w <- w - lr u
With the rate inside (Caffe; their equation 10), where the correction c is lr / previous lr, or else 1:
    v <- m c v + lr d;  w <- w - v
LARS first multiplies each tensor's d by its trust ratio.
"""

import copy
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from largebatch.optim.lars import Factors, adapt, norms, trust_ratios
from largebatch.recipe import LARS, SGD, Adam

NORM_LAYERS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def parameter_kinds(network: nn.Module, norms: Container[str] = ()) -> dict[str, str]:
    """Whether each trained parameter is a "norm", a "bias" or a "weight". `norms` names those of normalisation layers
    that are not torch's."""
    kinds, modules = {}, dict(network.named_modules())  # a scripted model has no get_submodule
    for name, parameter in network.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if parameter.requires_grad:
            is_norm = name in norms or isinstance(modules[owner], NORM_LAYERS)
            is_bias = leaf == "bias" or leaf.endswith("_bias") or leaf.startswith("bias_")  # as in an LSTM
            kinds[name] = "norm" if is_norm else "bias" if is_bias else "weight"
    return kinds


@dataclass(frozen=True)
class _Slot:
    """A parameter and the optimizer's state for it."""

    name: str
    weight: Tensor
    state: list[Tensor]


def _tensors(slots: list[_Slot]) -> tuple[list[Tensor], list[Tensor]]:
    weights = [slot.weight for slot in slots]
    return weights, [weight.grad for weight in weights if weight.grad is not None]


class Optimizer:
    def __init__(
        self,
        settings: SGD | LARS | Adam,
        network: nn.Module,
        only: Container[str] | None = None,
        norms: Container[str] = (),
    ) -> None:
        self.settings = settings
        self.decays = True  # whether weight decay is still on
        self.previous_lr = 0.0
        self.slots: dict[str, _Slot] = {}
        self.groups: dict[tuple[float, bool], list[_Slot]] = {}  # by weight decay and whether LARS adapts
        self._factors: dict[tuple[str, ...], Factors] = {}
        weights = dict(network.named_parameters())
        for name, kind in parameter_kinds(network, norms).items():
            if only is not None and name not in only:
                continue
            weight = weights[name]
            state = [torch.zeros_like(weight)]
            if isinstance(settings, Adam):
                state += [torch.zeros_like(weight), torch.zeros((), device=weight.device)]
            self.slots[name] = _Slot(name, weight, state)
            decay = 0.0 if kind in settings.undecayed else settings.weight_decay
            adapted = isinstance(settings, LARS) and settings.adapts(kind)
            self.groups.setdefault((decay, adapted), []).append(self.slots[name])

    def copy_on_cpu(self) -> "Optimizer":
        """With weights and state of its own."""
        twin = copy.copy(self)
        twin.slots = {
            name: _Slot(
                name, slot.weight.detach().to("cpu", copy=True), [each.to("cpu", copy=True) for each in slot.state]
            )
            for name, slot in self.slots.items()
        }
        twin._factors = {}
        twin.groups = {key: [twin.slots[slot.name] for slot in group] for key, group in self.groups.items()}
        return twin

    def gradients(self) -> list[Tensor]:
        return [slot.weight.grad for slot in self.slots.values() if slot.weight.grad is not None]

    def clear_gradients(self) -> None:
        for slot in self.slots.values():
            slot.weight.grad = None

    @torch.no_grad()
    def step(self, lr: float, skip: Tensor | None = None) -> None:
        """Update from the whole batch's mean gradient, which is used up. A `skip` of 1 changes nothing."""
        settings = self.settings
        if settings.clip_norm:
            nn.utils.clip_grad_norm_([slot.weight for slot in self.slots.values()], settings.clip_norm, foreach=True)
        if isinstance(settings, SGD) and settings.momentum_correction and self.previous_lr not in (0.0, lr):
            torch._foreach_mul_([slot.state[0] for slot in self.slots.values()], lr / self.previous_lr)
        self.previous_lr = lr
        for slots, decay, adapted in self._with_gradients():
            self._update(slots, lr, decay, adapted, skip)

    def _with_gradients(self) -> Iterator[tuple[list[_Slot], float, bool]]:
        for (decay, adapted), group in self.groups.items():
            if slots := [slot for slot in group if slot.weight.grad is not None]:
                yield slots, decay if self.decays else 0.0, adapted

    @torch.no_grad()
    def layer_norms(self, lr: float) -> dict[str, list[float]]:
        """Each tensor's weight norm, gradient norm and trust ratio. This alone waits for the device."""
        found: dict[str, list[float]] = {}
        limit = self.settings.clip_norm
        clipping = min(1.0, limit / (float(nn.utils.get_total_norm(self.gradients())) + 1e-6)) if limit else 1.0
        for slots, decay, adapted in self._with_gradients():
            weight_norms, gradient_norms = norms(*_tensors(slots))
            gradient_norms, ratios = gradient_norms * clipping, torch.ones_like(weight_norms)
            if isinstance(self.settings, LARS) and adapted:
                ratios = trust_ratios(self.settings.rule, weight_norms, gradient_norms, lr, decay)
            rows = torch.stack([weight_norms, gradient_norms, ratios], 1).tolist()
            found |= {slot.name: row for slot, row in zip(slots, rows, strict=True)}
        return found

    def _update(self, slots: list[_Slot], lr: float, decay: float, adapted: bool, skip: Tensor | None) -> None:
        settings = self.settings
        weights, gradients = _tensors(slots)
        first, *others = map(list, zip(*(slot.state for slot in slots), strict=True))
        shared: dict[str, Any] = {"fused": True, "found_inf": skip, "maximize": False}
        if isinstance(settings, Adam):
            beta1, beta2 = settings.betas
            shared |= {"amsgrad": False, "beta1": beta1, "beta2": beta2, "eps": settings.eps}
            adam(weights, gradients, first, others[0], [], others[1], lr=lr, weight_decay=decay, **shared)
            return
        inside = settings.rule.lr_in_buffer if isinstance(settings, LARS) else settings.lr_in_buffer
        if isinstance(settings, LARS) and adapted:
            adapt(settings.rule, weights, gradients, lr, decay, self._factors_for(slots))
            decay = 0.0
        if inside:
            torch._foreach_mul_(gradients, lr)
            lr, decay = 1.0, decay * lr
        shared |= {"momentum": settings.momentum, "nesterov": isinstance(settings, SGD) and settings.nesterov}
        sgd(weights, gradients, first, lr=lr, weight_decay=decay, dampening=0.0, **shared)

    def _factors_for(self, slots: list[_Slot]) -> Factors:
        names = tuple(slot.name for slot in slots)
        if names not in self._factors:
            if len(self._factors) >= len(self.groups):  # a model that skips layers brings ever new sets
                self._factors.clear()
            self._factors[names] = Factors([slot.weight for slot in slots])
        return self._factors[names]

    def state_dict(self) -> dict[str, Any]:
        return {"previous_lr": self.previous_lr, "slots": {name: slot.state for name, slot in self.slots.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.previous_lr = saved["previous_lr"]
        for name, slot in self.slots.items():
            for tensor, value in zip(slot.state, saved["slots"][name], strict=True):
                tensor.copy_(value)  # keeps the parameter's memory layout, which the fused kernels rely on
