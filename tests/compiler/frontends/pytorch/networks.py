"""Tiny modules. Import this only once PyTorch is known to be there."""

from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn

Pair = namedtuple("Pair", ["low", "high"])


@dataclass
class Report:
    mean: torch.Tensor
    pair: Pair
    absent: None = None


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Dropout(), nn.GELU())
        self.body[1].running_mean.normal_()
        self.head = nn.Linear(4, 5)
        self.gain = torch.tensor([1.5])

    def forward(self, image, *, times=2):
        features = self.body(image) * self.gain * times
        return {"logits": self.head(features.mean((2, 3))), "maps": (None, features.flatten(2))}


class Blend(nn.Module):
    def forward(self, first, second):
        first += 1
        return first - 2 * second


class Branch(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return x - 1
