"""Finding the parameters of a model's own normalisation layers, by what the layers do."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

NORM_FUNCTIONS = {"batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm"}


class _NormCalls(TorchFunctionMode):
    """Notes the parameters that are handed to torch's normalising functions, from whichever module."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in NORM_FUNCTIONS:
            self.parameters.update(id(value) for value in (*args[1:], *kwargs.values()))
        return func(*args, **kwargs)


@torch.no_grad()
def norm_parameters(network: nn.Module, run: Callable[[], object]) -> frozenset[str]:
    """Their names. `run` makes one forward pass. The network is spoilt for training."""
    shapes: dict[nn.Module, torch.Size] = {}

    def note_shape(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and isinstance(inputs[0], Tensor) and getattr(output, "shape", None) == inputs[0].shape:
            shapes[layer] = output.shape

    hooks = [layer.register_forward_hook(note_shape) for layer in network.modules() if _is_leaf(layer)]
    with _NormCalls() as calls:
        for training in (True, False):  # in evaluation, no layer is skipped at random
            network.train(training)
            run()
    for hook in hooks:
        hook.remove()
    # One layer speaks for its class, since another may see a single pixel or have its normalisation turned off.
    classes: set[type] = set()
    for layer, shape in shapes.items():
        with suppress(TypeError, RuntimeError):  # it needs further arguments
            if type(layer) not in classes and _normalises(layer, shape):
                classes.add(type(layer))
    layers = [layer for layer in network.modules() if type(layer) in classes or _is_scripted_norm(layer)]
    found = calls.parameters | {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}
    return frozenset(name for name, parameter in network.named_parameters() if id(parameter) in found)


def _is_leaf(layer: nn.Module) -> bool:
    """Whether it has parameters, and its children have none. A scripted layer takes no hooks."""
    own = len(list(layer.parameters(recurse=False)))
    return 0 < own == len(list(layer.parameters())) and not isinstance(layer, torch.jit.ScriptModule)


def _is_scripted_norm(layer: nn.Module) -> bool:
    """What it does cannot be observed, but it remembers which of torch's classes it was."""
    return (
        isinstance(layer, torch.jit.ScriptModule) and "Norm" in layer.original_name and hasattr(nn, layer.original_name)
    )


def _normalises(layer: nn.Module, shape: torch.Size) -> bool:
    """A norm layer scales each value by statistics of others. So it is neither elementwise, like a layer scale or
    PReLU, nor affine, like a convolution; and it has parameters for each channel or value, not for each pair."""
    if not all(_is_per_value(parameter, shape) for parameter in layer.parameters()):
        return False

    def call(inputs: Tensor) -> Tensor:
        with torch.random.fork_rng([]):
            outputs: Tensor = layer(inputs.clone())
        return outputs

    layer.train()
    # The channels differ in scale, along whichever axis they lie.
    one, other = (
        torch.randn(shape) * torch.rand(shape[1:2] + (1,) * (len(shape) - 2)) * torch.rand(shape[-1]) for _ in range(2)
    )
    kept = torch.rand(shape) < 0.5
    outputs = call(one)
    elementwise = torch.allclose(outputs[kept], call(torch.where(kept, one, 10 * other))[kept], atol=1e-5)
    affine = torch.allclose(call(one + other) + call(0 * one), outputs + call(other), atol=1e-3)
    return not (elementwise or affine)


def _is_per_value(parameter: Tensor, shape: torch.Size) -> bool:
    sides = parameter.squeeze().shape
    return sides.numel() in (1, *shape[1:]) or (len(sides) > 1 and sides == shape[1:])
