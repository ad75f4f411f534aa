"""One run of a small table, as a lean script would do it: the images in memory as tensors, and no DataLoader.

Its arguments are a spec as JSON and a folder with images.npz. It prints each epoch's error, and saves its weights.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from stock import stock_network, stock_optimizer, update
from torch import nn

from largebatch.schedule import learning_rate
from largebatch.spec import RunSpec

spec, folder = RunSpec.parse(json.loads(sys.argv[1])), Path(sys.argv[2])
arrays = {name: torch.from_numpy(array) for name, array in np.load(folder / "images.npz").items()}
(mean,), (std,) = spec.transform.mean, spec.transform.std
train, val = ((arrays[split].movedim(-1, 1).contiguous() / 255 - mean) / std for split in ("train", "val"))
torch.manual_seed(spec.seed)
network = stock_network(spec, int(arrays["train_labels"].max()) + 1, chunked=True)
optimizer, scaler = stock_optimizer(spec, network), torch.amp.GradScaler("cpu", enabled=False)
steps = len(train) // spec.batch


def summed_loss(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(network(inputs), labels, reduction="sum")


for epoch in range(spec.epochs):
    network.train()
    for step, batch in enumerate(torch.randperm(len(train)).split(spec.batch)[:steps], epoch * steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(spec.rates, step, steps, spec.epochs)
        optimizer.zero_grad()
        update(spec, optimizer, scaler, summed_loss, [(train[batch], arrays["train_labels"][batch])])
    network.eval()
    with torch.no_grad():
        logits = torch.cat([network(images) for images in val.split(512)])
    if not logits.isfinite().all():
        print("nan")
        break
    print(100 * (logits.argmax(1) != arrays["val_labels"]).double().mean().item())
torch.save(network.state_dict(), folder / "weights.pt")
