"""The counts of `make gpu-budget` stay within their limits, and the counter agrees with sums made by hand."""

import pytest
import simulator
import torch
from torch import nn

if not simulator.active():
    pytest.skip("needs tests/gpu/simulate", allow_module_level=True)

from budget import cost_of
from counting import count_compiled, count_uncompiled

from largebatch.models.kernels.norm import ghost_norm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("way", "megabytes", "kernels"), [("default", 320, 699), ("no-triton", 380, None), ("uncompiled", 480, None)]
)
def test_resnet_50_is_within_its_budget(way, megabytes, kernels):
    cost = cost_of("resnet-50", way)
    assert (cost.images, cost.pass_sizes) == (256, 1)
    assert cost.count.moved["convolution"] and cost.count.moved["convolution_backward"]
    assert cost.megabytes <= megabytes
    assert kernels is None or cost.kernels <= kernels


def test_alexnet_moves_less_than_plain_pytorch():
    assert cost_of("alexnet-bn", "default").megabytes < 0.8 * cost_of("alexnet-bn", "plain").megabytes


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = nn.Parameter(torch.empty(64, 64, 32, 32, device="cuda", memory_format=torch.channels_last))

    def forward(self):
        return (ghost_norm(self.inputs, 2, None, None, 1e-5).outputs.square().sum(),)


@pytest.mark.parametrize("counter", [count_compiled, count_uncompiled])
def test_every_read_of_our_own_kernels_is_counted(counter):
    """Forward, BN reads its inputs twice and writes once. Backward, it reads them and the gradient twice each."""
    module = Normalising()
    moved = counter(module, ()).moved
    ours = sum(size for kind, size in moved.items() if kind.startswith("our "))
    assert ours / module.inputs.nbytes == pytest.approx(3 + 5, abs=0.2)
