"""Awkward models that are ordinary PyTorch. `make(num_classes, kind)` builds one of ZOO, or of UNFIT."""

import itertools
import pkgutil
from collections import namedtuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH = 4


class Net(nn.Module):
    """`call` stands for the call of the middle layer, and `wrap` makes the output."""

    def __init__(self, classes, middle, call=lambda layer, x: layer(x), wrap=lambda logits, features: logits):
        super().__init__()
        self.stem, self.middle, self.head = nn.Conv2d(3, WIDTH, 3, 2), middle, nn.Linear(4 * WIDTH, classes)
        self.call, self.wrap = call, wrap

    def forward(self, images):
        features = F.adaptive_avg_pool2d(self.call(self.middle, self.stem(images)).tanh(), 2).flatten(1)
        return self.wrap(self.head(features), features)


def bn(kind=nn.BatchNorm2d, **settings):
    """As if pretrained."""
    layer = kind(WIDTH, **settings)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    layer.num_batches_tracked += 7
    return layer


def block():
    return nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), bn(), nn.ReLU())


def with_attributes(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def per_channel(value):
    return nn.Parameter(torch.full((WIDTH, 1, 1), value))


def without_momentum(layer, x):
    momentum, layer.momentum = layer.momentum, 0.0
    x = layer(x)
    layer.momentum = momentum
    return x


class Spectral(nn.Module):
    def __init__(self, learned=False):
        super().__init__()
        gains = torch.tensor([1j, 2 - 1j, 0.5, 1 + 3j]).view(WIDTH, 1, 1)
        self.gains = nn.Parameter(gains) if learned else nn.Buffer(gains)

    def forward(self, x):
        return torch.fft.ifft2(torch.fft.fft2(x) * self.gains).abs()


class AlwaysFrozen(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps)


class NeverTraining(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class FreezingInTrain(Net):
    def train(self, mode=True):  # returns nothing
        super().train(mode)
        self.middle.eval()


class StoppingInTrain(Net):
    def train(self, mode=True):
        self.middle.momentum = 0.0
        return super().train(mode)


class Shifted(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(2 * x + 1).relu()


class SynchronisedWithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


class HandWrittenBN(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = per_channel(1.0), per_channel(0.1)
        self.register_buffer("mean", torch.zeros(WIDTH, 1, 1))
        self.register_buffer("limit", torch.tensor(torch.inf))

    def forward(self, x):
        mean = x.mean((0, 2, 3))[:, None, None] if self.training else self.mean
        if self.training:
            self.mean = 0.8 * self.mean + 0.2 * mean.detach()
        return ((x - mean) / x.std(1, keepdim=True) * self.gain + self.shift).minimum(self.limit)


class HandWrittenLayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.g, self.b = per_channel(1.0), per_channel(0.1)

    def forward(self, x):
        return (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1e-3).sqrt() * self.g + self.b


class InlineNorm(nn.Module):
    """Only `gain` belongs to the norm."""

    def __init__(self):
        super().__init__()
        self.gain, self.scale, self.conv = nn.Parameter(torch.ones(WIDTH)), per_channel(0.5), nn.Conv2d(WIDTH, WIDTH, 1)

    def forward(self, x):
        return x + self.scale * self.conv(F.group_norm(x, 2, self.gain))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = per_channel(0.5)

    def forward(self, x):
        return x * self.weight


class Caching(nn.Module):
    def forward(self, x):
        if not hasattr(self, "grid"):
            self.grid = torch.linspace(0, 1, x.shape[-1], dtype=x.dtype)
        self.last_input = x.detach()
        return x + self.grid


def timm_layer(name, **settings):
    return pkgutil.resolve_name(f"timm.layers.{name}")(WIDTH, **settings)


def odd_strides(classes):
    network = Net(classes, nn.Conv2d(WIDTH, WIDTH, 1))
    network.head.weight = nn.Parameter(torch.randn(classes, 40)[:, : 4 * WIDTH] / 4)
    network.head.bias = nn.Parameter(torch.randn(2 * classes)[::2])
    network.middle.weight = nn.Parameter(network.middle.weight.data.transpose(0, 1))
    return network


def with_spare_layer(network):
    network.spare = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return network


def with_new_head(network):
    network.head = nn.Linear(network.head.in_features, network.head.out_features)
    return network


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True) if x.requires_grad else layer(x)


def by_strides(layer, x):
    return x.as_strided(x.shape, (x[0].numel(), x[0, 0].numel(), x.shape[3], 1))


Outputs = namedtuple("Outputs", "features logits")

# Each has BN or another norm as `middle`, whose parameters are then all undecayed, unless DECAYED says otherwise.
ZOO = {
    "stock": lambda n: Net(n, bn()),
    "eval-in-function": lambda n: Net(n, bn().eval()),
    "eval-part": lambda n: Net(n, nn.Sequential(bn(), nn.Dropout(0.5)).requires_grad_(False).eval()),
    "eval-whole": lambda n: with_new_head(Net(n, bn()).eval()),
    "eval-in-train": lambda n: FreezingInTrain(n, bn()),
    "eval-in-forward": lambda n: Net(n, bn(), lambda layer, x: layer.eval()(x)),
    "train-replaced": lambda n: Net(n, with_attributes(bn().eval(), train=lambda mode: None)),
    "never-training": lambda n: Net(n, bn(NeverTraining)),
    "frozen-subclass": lambda n: Net(n, bn(AlwaysFrozen)),
    "momentum-zero": lambda n: StoppingInTrain(n, bn()),
    "tracking-off": lambda n: Net(n, with_attributes(bn(), track_running_stats=False)),
    "cumulative": lambda n: Net(n, bn(momentum=None)),
    "subclass": lambda n: Net(n, bn(Shifted)),
    "called-twice": lambda n: Net(n, bn(), lambda layer, x: layer(layer(x).relu())),
    "sync": lambda n: Net(n, bn(nn.SyncBatchNorm)),
    "sync-subclass": lambda n: Net(n, bn(SynchronisedWithActivation)),
    "instance": lambda n: Net(n, nn.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True)),
    "hand-written-bn": lambda n: Net(n, HandWrittenBN()),
    "hand-written-ln": lambda n: Net(n, HandWrittenLayerNorm()),
    "inline-norm": lambda n: Net(n, InlineNorm()),
    "no-norms": lambda n: Net(n, nn.Sequential(Scale(), nn.PReLU(WIDTH), nn.Conv2d(WIDTH, WIDTH, 1, groups=WIDTH))),
    "spectral": lambda n: Net(n, nn.utils.parametrizations.spectral_norm(nn.Conv2d(WIDTH, WIDTH, 1, bias=False))),
    "timm-bn-act": lambda n: Net(n, timm_layer("BatchNormAct2d")),
    "timm-rms": lambda n: Net(n, timm_layer("RmsNorm2d")),
    "timm-evo-batch": lambda n: Net(n, timm_layer("EvoNorm2dB0")),
    "timm-evo-sample": lambda n: Net(n, timm_layer("EvoNorm2dS0", groups=2)),
    "timm-evo-linear": lambda n: Net(
        n, nn.Sequential(*(timm_layer("EvoNorm2dS0", groups=2, apply_act=act) for act in (True, False)))
    ),
    "scripted": lambda n: Net(n, torch.jit.script(bn())),
    "timm-frn": lambda n: Net(n, timm_layer("FilterResponseNormTlu2d")),
    "timm-grn": lambda n: Net(n, timm_layer("grn.GlobalResponseNorm", channels_last=False)),
    "momentum-in-forward": lambda n: Net(n, bn(), without_momentum),
    "complex-buffer": lambda n: Net(n, Spectral()),
    "odd-strides": odd_strides,
    "as-strided": lambda n: Net(n, nn.Identity(), by_strides),
    "checkpoint": lambda n: Net(n, block(), lambda layer, x: checkpoint(layer, x, use_reentrant=False)),
    "reentrant-unused": lambda n: with_spare_layer(Net(n, block(), reentrant)),
    "reentrant-shared": lambda n: Net(n, Scale(), lambda layer, x: reentrant(layer, reentrant(layer, x))),
    "unused": lambda n: with_spare_layer(Net(n, bn())),
    "cache": lambda n: Net(n, Caching()),
    "dict": lambda n: Net(n, bn(), wrap=lambda logits, features: {"aux": 2 * logits, "logits": logits}),
    "dict-by-shape": lambda n: Net(n, bn(), wrap=lambda logits, features: {"features": features, "scores": logits}),
    "named-tuple": lambda n: Net(n, bn(), wrap=lambda logits, features: Outputs(features, logits)),
}
DECAYED = {
    "inline-norm": ("middle.scale", "middle.conv.weight"),
    "no-norms": ("middle.0.weight", "middle.1.weight", "middle.2.weight"),
    "spectral": ("middle.parametrizations.weight.original",),
    "odd-strides": ("middle.weight",),
    "checkpoint": ("middle.0.weight",),
    "reentrant-unused": ("middle.0.weight", "spare.0.weight"),
    "reentrant-shared": ("middle.weight",),
}

CALLS = 0


def count_in_attribute(layer, x):
    layer.calls += layer.training
    return x if layer.calls < 1000 else 2 * x


def count_in_global(layer, x):
    global CALLS
    CALLS += 1
    return x


def count_in_iterator(layer, x):
    return x if next(layer.calls) < 1000 else 2 * x


def start_from_first_batch(layer, x):
    if not layer.started:
        layer.weight.data /= x.detach().std()
        layer.started = True
    return layer(x)


def with_clipping_hook(network):
    network.head.weight.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return network


def update_always(layer, x):
    layer.mean.lerp_(x.detach().mean(), 0.1)
    return x


# Each with what its refusal says.
UNFIT = {
    "'middle.calls' from one": lambda n: Net(n, with_attributes(Scale(), calls=0), count_in_attribute),
    "'zoo.CALLS' from one": lambda n: Net(n, Scale(), count_in_global),
    "keeps 'middle.calls'": lambda n: Net(n, with_attributes(Scale(), calls=itertools.count()), count_in_iterator),
    "keeps 'middle.weight'": lambda n: Net(n, with_attributes(Scale(), started=False), start_from_first_batch),
    "other outputs after earlier": lambda n: Net(
        n, with_attributes(Scale(), own=np.random.default_rng(0)), lambda layer, x: x * layer.own.random()
    ),
    "view_as_complex": lambda n: Net(n, Spectral(learned=True)),
    "set clip_norm": lambda n: with_clipping_hook(Net(n, Scale())),
    "buffers in evaluation": lambda n: Net(n, HandWrittenBN(), update_always),
    "'a', 'b'. Put them under": lambda n: Net(n, Scale(), wrap=lambda logits, _: {"a": logits, "b": logits}),
    "could not be built: ValueError: invalid literal.*zoo.py, line": lambda n: int("deep"),
    r"error of its own:\s.*ValueError: invalid literal": lambda n: Net(n, Scale(), lambda layer, x: int("deep")),
}


def make(num_classes, kind):
    return (ZOO | UNFIT)[kind](num_classes)
