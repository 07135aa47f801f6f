"""A small network with dropout and BatchNorm, its data, and a plain loop that trains it."""

import random

import numpy as np
import torch
from torch import nn


def network(seed=0):
    torch.manual_seed(seed)
    units = [
        nn.Sequential(nn.Conv2d(n, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(0.2))
        for n in (3, 6, 6)
    ]
    return nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))


def pictures(seed, count=60):
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    patterns, noise = (torch.rand(n, 3, 8, 8, generator=generator) for n in (3, count))
    return torch.utils.data.TensorDataset((255 * (0.3 * patterns[labels] + 0.7 * noise)).byte(), labels)


DATA = {"own": pictures(0), "other": pictures(1)}
OPTIONS = {"size": 8, "layers": ["0", "1", "2"], "id": "own", "l2": [0.1]}


def train(model, after_step=lambda step: None, steps=3, device="cpu"):
    """It draws from every generator, and returns all that training leaves."""
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    images, labels = (one.to(device) for one in DATA["own"].tensors)
    for step in range(steps):
        rows = torch.randperm(60)[:16].to(device)
        loss = nn.functional.cross_entropy(model(images[rows] / 255 + random.random()), labels[rows])
        (loss * np.random.uniform(0.5, 1)).backward()
        after_step(step)  # with gradients waiting
        optimizer.step()
        optimizer.zero_grad()
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


def assert_equal_states(first, second):
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def on_rank(rank, folder):
    """One of two processes that train together, first alone and then monitored."""
    from tunnelprobe import Monitor

    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    plain = train(nn.parallel.DistributedDataParallel(network()))
    model, heights = nn.parallel.DistributedDataParallel(network()), []
    monitor = Monitor(model, DATA, folder / f"rank{rank}", **OPTIONS)
    assert_equal_states(plain, train(model, lambda step: heights.append(monitor.probe(step).height)))
    assert heights == [1 - rank] * 3
    torch.distributed.destroy_process_group()
