"""Models as users write them, for `model = "user_models:<name>"`."""

import os
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Classic(nn.Module):
    """Calls `view`, uses one dropout twice, and has a layer that it never calls."""

    def __init__(self, num_classes, norm=True):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 6, 3),
            nn.BatchNorm2d(6, momentum=0.3) if norm else nn.Identity(),
            nn.ReLU(inplace=True),
            nn.Dropout2d(0.2),
            nn.MaxPool2d(4),
        )
        self.hidden = nn.Sequential(nn.LazyLinear(12), nn.BatchNorm1d(12, momentum=0.2) if norm else nn.Identity())
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(12, num_classes)
        self.spare = nn.Linear(3, 3)

    def forward(self, images):
        features = self.features(images)
        return self.head(self.drop(self.hidden(self.drop(features.view(len(features), -1))).relu()))


class _Wrapped(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), self.norm(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(16, num_classes)

    norm = nn.BatchNorm2d

    def forward(self, images):
        return self.head(self.middle(self.body(images)))

    def middle(self, features):
        return self.drop(features)


class FunctionalDropout(_Wrapped):
    def middle(self, features):
        return nn.functional.dropout(features, 0.3, self.training)


class Recomputed(_Wrapped):
    def middle(self, features):
        return checkpoint(lambda values: self.drop(values).tanh(), features, use_reentrant=False)


class SequenceFirst(_Wrapped):
    def middle(self, features):
        return self.drop(features.T).T


class Reentrant(_Wrapped):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.block = nn.Sequential(nn.Linear(16, 16), self.drop)

    def middle(self, features):
        return checkpoint(self.block, features, use_reentrant=True) if self.training else self.block(features)


class Skipping(_Wrapped):
    """Draws from torch's generator to skip a block that has BN, and squeezes its batch dimension if it can."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))

    def middle(self, features):
        features = self.drop(features).squeeze()
        return features if self.training and torch.rand(()) < 0.5 else features + self.block(features)


class AlwaysDropping(_Wrapped):
    def middle(self, features):
        return nn.functional.dropout(features, 0.3)


class NormWithActivation(nn.BatchNorm2d):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


class OwnNorm(_Wrapped):
    norm = NormWithActivation


class Synchronised(_Wrapped):
    norm = nn.SyncBatchNorm


class Counting(_Wrapped):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("seen", torch.zeros(()))

    def middle(self, features):
        self.seen += len(features)
        return features


def grey(num_classes):
    return nn.Sequential(nn.Conv2d(1, 2, 7, 7), nn.Flatten(), nn.Linear(32, num_classes))


def wrong_width(num_classes):
    return _Wrapped(num_classes + 1)


class Hungry(_Wrapped):
    """Runs out of memory in float64, which the check before a launch does not use."""

    def __init__(self, num_classes, limit):
        super().__init__(num_classes)
        self.limit = limit

    def middle(self, features):
        if features.dtype == torch.float64 and len(features) > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.drop(features)


class Slow(_Wrapped):
    """Sleeps in each training pass, so that a fault has time to strike without costing CPU time."""

    def middle(self, features):
        if self.training and features.dtype == torch.float64:
            time.sleep(float(os.environ.get("PASS_SLEEP_S", 0)))
        return self.drop(features)


class Flat(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.LazyLinear(num_classes))
