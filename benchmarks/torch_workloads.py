"""The models of `workloads.py` in PyTorch, under DistributedDataParallel."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks import devices

CLASSES = 10


class _MeanOverTokens(nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.mean(1)


def _workload(name: str) -> tuple[list[nn.Module], torch.Tensor]:
    """The layers before the last, and a global batch."""
    if name == "mlp":
        layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
        return layers, torch.rand(256, 784)
    if name == "cnn":
        blocks = [
            (nn.Conv2d(*sizes, 3), nn.ReLU(), nn.MaxPool2d(2)) for sizes in ((1, 32), (32, 64))
        ]
        return [*blocks[0], *blocks[1], nn.Flatten()], torch.rand(256, 1, 28, 28)
    if name == "transformer":
        encoders = [nn.TransformerEncoderLayer(64, 4, 256, 0, batch_first=True) for _ in range(6)]
        return [nn.Embedding(1000, 64), *encoders, _MeanOverTokens()], torch.randint(1000, (32, 32))
    table = nn.Embedding(200_000, 32, sparse=not devices.on_gpus())  # Only gloo sums sparse ones.
    layers = [table, nn.Flatten(), nn.Linear(640, 128), nn.ReLU()]
    return layers, torch.randint(200_000, (512, 20))


def training_step(name: str) -> Callable[[], None]:
    layers, batch = _workload(name)
    inputs = batch[: len(batch) // torch.distributed.get_world_size()]
    labels = torch.randint(CLASSES, (len(inputs),))
    body = nn.Sequential(*layers)
    head = nn.Linear(body(inputs).shape[1], CLASSES)
    parts = nn.Sequential(body, head), inputs, labels
    network, inputs, labels = (part.to(devices.for_torch()) for part in parts)
    # These settings are the ones that PyTorch's tuning guide recommends.
    if inputs.ndim == 4:
        network, inputs = (x.to(memory_format=torch.channels_last) for x in (network, inputs))
    is_dense = name != "recsys" or devices.on_gpus()
    model = nn.parallel.DistributedDataParallel(
        network, gradient_as_bucket_view=is_dense, static_graph=is_dense
    )
    if name == "recsys":
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step
