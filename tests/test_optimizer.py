"""Each update against its equations, written out one tensor at a time."""

import copy

import pytest
import torch
from torch import nn

from largebatch.optim.loss_scale import GROWTH_STEPS, INITIAL_SCALE, LossScale
from largebatch.optim.optimizer import Optimizer
from largebatch.recipe import LARS, SGD, Adam

RATES = [0.0, 0.01, 0.2, 0.5, 0.5, 0.05, 0.05]
DECAY, MOMENTUM = 0.01, 0.9
KINDS = ["weight", "bias", "norm", "norm", "weight", "bias"]


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 5))  # BN's bias has a zero norm
    return layers.double().to(memory_format=torch.channels_last)


def gradient(step, index, like):
    drawn = torch.randn(like.shape, generator=torch.Generator().manual_seed(10 * step + index), dtype=like.dtype)
    return torch.empty_like(like).copy_(drawn * (0 if (step, index) == (2, 4) else 1e-3 if index == 0 else 1))


def trained(settings, rates=RATES):
    model = network()
    optimizer = Optimizer(settings, model)
    for step, lr in enumerate(rates):
        for index, parameter in enumerate(model.parameters()):
            parameter.grad = gradient(step, index, parameter)
        optimizer.step(lr)
    return [parameter.detach() for parameter in model.parameters()]


def by_hand(update):
    """`update(w, g, v, lr, kind)` returns the new weight and buffer."""
    results = []
    for index, parameter in enumerate(network().parameters()):
        weight, buffer = parameter.detach(), 0
        for step, lr in enumerate(RATES):
            weight, buffer = update(weight, gradient(step, index, weight), buffer, lr, KINDS[index])
        results.append(weight)
    return results


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("no_decay", [(), ("norm",), ("bias", "norm")])
def test_sgd(nesterov, inside, no_decay):
    def update(w, g, v, lr, kind):
        d = (g + (0 if kind in no_decay else DECAY) * w) * (lr if inside else 1)
        v = MOMENTUM * v + d
        return w - (1 if inside else lr) * (d + MOMENTUM * v if nesterov else v), v

    settings = SGD(lr=1, weight_decay=DECAY, nesterov=nesterov, lr_in_buffer=inside, no_decay=no_decay)
    same(trained(settings), by_hand(update))


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_correction_makes_the_rate_inside_equal_the_rate_outside(nesterov):
    outside = SGD(lr=1, weight_decay=DECAY, nesterov=nesterov)
    inside = outside.replace(lr_in_buffer=True)
    same(trained(inside.replace(momentum_correction=True), RATES[1:]), trained(outside, RATES[1:]))
    assert not torch.allclose(trained(inside, RATES[1:])[1], trained(outside, RATES[1:])[1])


def paper(w, g, v, lr, kind):
    ratio = 0.001 * w.norm() / (g.norm() + DECAY * w.norm()) if w.norm() and g.norm() else 1
    v = MOMENTUM * v + lr * ratio * (g + DECAY * w)
    return w - v, v


def nvcaffe_larc(w, g, v, lr, kind):
    v = MOMENTUM * v + lr * (0.001 * w.norm() / g.norm() if w.norm() and g.norm() else 1) * (g + DECAY * w)
    return w - v, v


def apex_larc(w, g, v, lr, kind):
    if w.norm() and g.norm():
        g = (g + DECAY * w) * min(0.02 * w.norm() / (g.norm() + DECAY * w.norm() + 1e-8) / lr, 1)
    v = MOMENTUM * v + g
    return w - lr * v, v


def mlperf(w, g, v, lr, kind):
    if kind == "weight":
        return paper(w, g, v, lr, kind)
    v = MOMENTUM * v + lr * g
    return w - v, v


def timm(w, g, v, lr, kind):
    if kind != "norm":
        ratio = 0.001 * w.norm() / (g.norm() + DECAY * w.norm() + 1e-8) if w.norm() and g.norm() else 1
        g = ratio * (g + DECAY * w)
    v = MOMENTUM * v + g
    return w - lr * v, v


@pytest.mark.parametrize("reference", [paper, nvcaffe_larc, apex_larc, mlperf, timm])
def test_lars_variants(reference):
    variant = reference.__name__.replace("_", "-")
    settings = LARS(lr=1, weight_decay=DECAY, variant=variant, no_decay=("norm",) if variant == "timm" else ())
    same(trained(settings), by_hand(reference))


def test_adam_with_clipping_against_torchs_plain_loop():
    model = network()
    reference = torch.optim.Adam(model.parameters(), betas=(0.8, 0.9), weight_decay=DECAY, foreach=False)
    for step, lr in enumerate(RATES):
        gradients = [gradient(step, index, parameter) for index, parameter in enumerate(model.parameters())]
        norm = torch.cat([each.flatten() for each in gradients]).norm()
        for parameter, each in zip(model.parameters(), gradients, strict=True):
            parameter.grad = each * min(1, 2 / (norm + 1e-6))
        reference.param_groups[0]["lr"] = lr
        reference.step()
    ours = trained(Adam(lr=1, betas=(0.8, 0.9), weight_decay=DECAY, clip_norm=2))
    same(ours, [parameter.detach() for parameter in model.parameters()])


@pytest.mark.parametrize("settings", [SGD(lr=1), LARS(lr=1, weight_decay=DECAY), Adam(lr=1, clip_norm=1)])
def test_an_overflow_skips_the_update_and_halves_the_scale(settings):
    model, scale = network().float(), LossScale(torch.device("cpu"))
    optimizer = Optimizer(settings, model)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["slots"]))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model[2].bias.grad[0] = torch.inf
    optimizer.step(0.1, scale.unscale(optimizer.gradients()))
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["slots"]), before, atol=0, rtol=0)
    assert scale.scale == INITIAL_SCALE / 2


def test_the_scale_doubles_after_a_calm_stretch():
    scale = LossScale(torch.device("cpu"))
    for _ in range(GROWTH_STEPS):
        gradients = [torch.full((2,), 3 * INITIAL_SCALE)]
        assert scale.unscale(gradients) == 0 and gradients[0][0] == 3
    assert scale.scale == 2 * INITIAL_SCALE
