"""Parts of a model that its function left in eval mode. They stay frozen, since the user has no loop that could see
to it after each `train()`."""

from collections.abc import Callable
from functools import partial

from torch import nn


def keep_frozen_parts(network: nn.Module) -> None:
    """Make `network.train` keep those parts as they are now, and return the network even if an override does not.

    A model that is in eval mode as a whole, as `from_pretrained` returns it, has no frozen parts.
    """
    frozen = [part for part in network.modules() if not part.training] if network.training else []
    modes = {module: module.training for part in frozen for module in part.modules()}
    vars(network)["train"] = partial(_train, network, network.train, modes)


def _train(
    network: nn.Module, own_train: Callable[[bool], object], modes: dict[nn.Module, bool], mode: bool = True
) -> nn.Module:
    own_train(mode)
    if mode:
        for module, training in modes.items():  # parents come first, so a layer inside a frozen part may still train
            if module.training != training:
                module.train(training)
    return network
