"""The same networks and methods in PyTorch, as a peer for the speed benchmarks."""

import resource
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot, scaled_dot_product_attention

CLASSES, MARGIN = 10, 0.5
_DRAWS, _WARM_UP_STEPS = 16, 3
_PATCH, _HEADS, _GROUPS, _BLOCKS_IN_A_GROUP = 16, 6, 4, 3
# mitjax's own table would bring JAX into this process, and into its peak memory.
RESNETS = {"resnet18": (False, (2, 2, 2, 2)), "resnet50": (True, (3, 4, 6, 3))}


def _convolve(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [*_convolve(inputs, width, 1), nn.ReLU(True), *_convolve(width, width, 3, stride)]
        else:
            layers = _convolve(inputs, width, 3, stride)
        last = _convolve(width, self.outputs, 1 if bottleneck else 3)
        self.residual = nn.Sequential(*layers, nn.ReLU(True), *last)
        reshapes = stride != 1 or inputs != self.outputs
        self.shortcut = nn.Sequential(*(_convolve(inputs, self.outputs, 1, stride) if reshapes else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.residual(x).add_(self.shortcut(x)))


def resnet(name: str, stem: str, width: int) -> nn.Sequential:
    """One child for each stage."""
    bottleneck, depths = RESNETS[name]
    if stem == "imagenet":
        stages = [nn.Sequential(*_convolve(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))]
    else:
        stages = [nn.Sequential(*_convolve(3, width, 3), nn.ReLU(True))]
    features = width
    for group, depth in enumerate(depths):
        stages.append(nn.Sequential())
        for position in range(depth):
            block = Block(features, width * 2**group, 2 if group and not position else 1, bottleneck)
            stages[-1].append(block)
            features = block.outputs
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, CLASSES))
    return nn.Sequential(*stages, head)


class Patches(nn.Module):
    def __init__(self, width: int, pixels: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(3, width, _PATCH, _PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + (pixels // _PATCH) ** 2, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.projection(x).flatten(2).transpose(1, 2)
        return torch.cat([self.class_token.expand(len(x), -1, -1), tokens], 1) + self.positions


class Attending(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TokenHead(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x[:, 0])


def vit(width: int, pixels: int) -> nn.Sequential:
    """ViT-S/16, if the width is 384. One child for each stage."""
    groups = [nn.Sequential(*(Attending(width) for _ in range(_BLOCKS_IN_A_GROUP))) for _ in range(_GROUPS)]
    groups[-1].append(nn.LayerNorm(width))
    return nn.Sequential(Patches(width, pixels), *groups, TokenHead(width, CLASSES))


def _lambdas(rng: np.random.Generator) -> tuple[float, float]:
    while True:
        first, second = rng.beta(1, 1, 2)
        lam1, lam2 = max(first, 1 - first), min(second, 1 - second)
        if lam1 - lam2 >= MARGIN:
            return lam1, lam2


def make_loss(model: nn.Sequential, method: str) -> Callable[..., torch.Tensor]:
    # BatchNorm would pool the statistics of two mixes in one batch. Without it, one batch is quicker.
    can_stack = not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())

    def loss(x: torch.Tensor, y: torch.Tensor, partners: torch.Tensor, lambdas: torch.Tensor) -> torch.Tensor:
        if method == "erm":
            return cross_entropy(model(x), y)
        if method == "mit_a_paired":
            (a, b), (ya, yb) = x.chunk(2), y.chunk(2)
        else:
            a, b, ya, yb = x, x[partners], y, y[partners]
        if method == "mixup_1.0":
            lam = lambdas[0, 0]
            targets = torch.lerp(one_hot(yb, CLASSES).float(), one_hot(ya, CLASSES).float(), lam)
            return cross_entropy(model(torch.lerp(b, a, lam)), targets)
        for index, stage in enumerate([model] if method == "mit_l" else model):
            lam1, lam2 = lambdas[index, 0], lambdas[index, 1]
            mixes = torch.lerp(b, a, lam1), torch.lerp(b, a, lam2)
            f1, f2 = stage(torch.cat(mixes)).chunk(2) if can_stack else (stage(mixes[0]), stage(mixes[1]))
            # Decoupling as two interpolations, which is the fewest passes over memory in eager mode.
            a, b = torch.lerp(f2, f1, (1 - lam2) / (lam1 - lam2)), torch.lerp(f2, f1, -lam2 / (lam1 - lam2))
        return (cross_entropy(a, ya) + cross_entropy(b, yb)) / 2

    return loss


def make_step(
    method: str, model: nn.Sequential, pixels: int, batch_size: int, mode: str, device: str, dtype: str
) -> Callable[[], torch.Tensor]:
    """A step on one batch that is already on the device: PyTorch pays for no input or augmentation."""
    layout = torch.contiguous_format if mode == "eager" else torch.channels_last
    model = model.to(device, memory_format=layout)
    torch.backends.cudnn.benchmark = True
    optimizer = torch.optim.SGD(
        model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4, fused=mode != "eager"
    )
    x = torch.randn(batch_size, 3, pixels, pixels, device=device).contiguous(memory_format=layout)
    y = torch.randint(CLASSES, (batch_size,), device=device)
    loss_of, rng = make_loss(model, method), np.random.default_rng(0)
    if mode not in ("eager", "channels_last"):
        loss_of = torch.compile(loss_of)
    # All that varies lies on the device, so no step waits for a copy, and a graph can replay it.
    drawn = [[_lambdas(rng) for _ in model] for _ in range(_DRAWS)]
    lambdas = torch.tensor(drawn, dtype=torch.float32, device=device)
    partners = torch.stack([torch.randperm(batch_size, device=device) for _ in drawn])
    turn = torch.zeros(1, dtype=torch.long, device=device)
    is_narrow = dtype == "bfloat16" or mode == "autocast"

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        turn.add_(1).remainder_(_DRAWS)
        # Autocast's cache of narrowed weights must not be captured in a graph.
        with torch.autocast(device, torch.bfloat16, enabled=is_narrow, cache_enabled=mode != "cuda_graph"):
            loss = loss_of(x, y, partners.index_select(0, turn)[0], lambdas.index_select(0, turn)[0])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return _in_one_graph(step) if mode == "cuda_graph" else step


def _in_one_graph(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """The whole step, with its optimiser. Compiling, cuDNN's search and the first momentum come before it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return loss

    # The graph knows only the addresses of the step's tensors, so they must stay alive.
    replay.captured = step
    return replay


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
