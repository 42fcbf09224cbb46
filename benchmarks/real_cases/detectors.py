"""Detectors with their post-processing, on pictures of any size."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import Yolo
from torch import Tensor, nn
from torch.nn import functional

from real_cases import Arrays, Case, made, one_call


class Suppress(torch.autograd.Function):
    """These two write ONNX's nodes. The exporter needs only the shapes of their results."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, *others: Any) -> Tensor:
        return torch.zeros(boxes.shape[1], 3, dtype=torch.int64)

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any, *limits: float) -> Any:
        numbers = (g.op("Constant", value_t=torch.tensor([n])) for n in (2**63 - 1, *limits))
        return g.op("NonMaxSuppression", boxes, scores, *numbers)


class Align(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor, boxes: Tensor, *others: Any) -> Tensor:
        return torch.randn(boxes.shape[0], x.shape[1], 7, 7)

    @staticmethod
    def symbolic(g: Any, x: Any, boxes: Any, images: Any, scale: float) -> Any:
        sizes = {"output_height_i": 7, "output_width_i": 7, "sampling_ratio_i": 2}
        return g.op("RoiAlign", x, boxes, images, spatial_scale_f=scale, **sizes)


class Detr(nn.Module):
    def __init__(self) -> None:
        """Its ResNet is stored by timm's names. That of transformers needs no further package."""
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        super().__init__()
        names = {r"model\.conv1": "model.embedder.embedder.convolution"}
        names[r"model\.bn1"] = "model.embedder.embedder.normalization"
        names |= {r"downsample\.0": "shortcut.convolution"}
        names |= {r"downsample\.1": "shortcut.normalization"}
        for i in range(4):
            names[rf"\.layer{i + 1}\."] = f".encoder.stages.{i}.layers."
            names[rf"\.conv{i + 1}\."] = f".layer.{i}.convolution."
            names[rf"\.bn{i + 1}\."] = f".layer.{i}.normalization."
        config = DetrConfig(backbone_config=ResNetConfig(out_indices=[4]), num_labels=91)
        self.net, loaded = DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50", config=config, key_mapping=names, output_loading_info=True
        )
        assert not loaded["missing_keys"], loaded

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        found = self.net(x)
        chances = found.logits.softmax(-1)[..., :-1]
        scores, best = chances.flatten(1).topk(100)
        queries, labels = best // chances.shape[2], best % chances.shape[2]
        centres, sizes = found.pred_boxes.chunk(2, -1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        return boxes.gather(1, queries[..., None].expand(-1, -1, 4)), scores, labels


def places(x: Tensor, stride: int) -> Tensor:
    """Return the x and the y of each pixel of the picture at this stride, as rows."""
    down, across = (torch.arange(side // stride) * float(stride) for side in x.shape[2:])
    return torch.stack(torch.meshgrid(down, across, indexing="ij")[::-1], -1).reshape(-1, 2)


class YoloBoxes(Yolo):
    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        bins, logits = super().forward(x).split([64, 80], 1)
        sides = bins.unflatten(1, (4, 16)).permute(0, 3, 1, 2).softmax(-1) @ torch.arange(16.0)
        levels = [(places(x, stride), stride) for stride in (8, 16, 32)]
        strides = torch.cat([torch.full_like(each, stride) for each, stride in levels])
        centres = torch.cat([each for each, _ in levels]) + strides / 2
        boxes = torch.cat(
            [centres - sides[..., :2] * strides, centres + sides[..., 2:] * strides], 2
        )
        # Of these untrained scores about one in 400 passes, as in a crowded picture.
        scores = (logits - 3.9).sigmoid()
        image, label, box = Suppress.apply(boxes, scores, 0.7, 0.25).unbind(1)
        return boxes[image, box], scores[image, label, box], label


def decoded(changes: Tensor, boxes: Tensor, x: Tensor) -> Tensor:
    sizes = boxes[..., 2:] - boxes[..., :2]
    centres = boxes[..., :2] + sizes * (0.5 + 0.1 * changes[..., :2])
    halves = sizes * (0.2 * changes[..., 2:]).clamp(max=4).exp() / 2
    limits = torch._shape_as_tensor(x)[[3, 2, 3, 2]].float()
    return torch.cat([centres - halves, centres + halves], -1).clamp(min=0).minimum(limits)


def survivors(boxes: Tensor, scores: Tensor, kinds: Tensor, least: float, overlap: float) -> Tensor:
    """Each kind of box is moved to a region of its own, so that one suppression serves all."""
    (kept,) = torch.where((scores > least) & (boxes[:, 2:] - boxes[:, :2] > 0.01).all(1))
    apart = boxes[kept] + (kinds[kept] * (boxes[kept].max() + 1))[:, None]
    return kept[Suppress.apply(apart[None], scores[kept][None, None], overlap)[:, 2]]


class TwoStages(nn.Module):
    """A small Faster R-CNN, with the operators that torchvision's is exported as."""

    def __init__(self, width: int = 64, classes: int = 21) -> None:
        super().__init__()

        def layer(before: int, after: int, stride: int = 1) -> nn.Module:
            conv = nn.Conv2d(before, after, 3, stride, 1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU())

        widths = 16, 32, 64, 128, 256
        self.stem, self.strides, self.classes = layer(3, 16, 2), (4, 8, 16, 32), classes
        self.stages = nn.ModuleList(
            nn.Sequential(layer(n // 2, n, 2), layer(n, n)) for n in widths[1:]
        )
        self.sides = nn.ModuleList(nn.Conv2d(n, width, 1) for n in widths[1:])
        self.proposer = nn.Sequential(layer(width, width), nn.Conv2d(width, 3 * 5, 1))
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(49 * width, 256), nn.ReLU(), nn.Linear(256, 5 * classes)
        )

    def pyramid(self, x: Tensor) -> list[Tensor]:
        maps, x = [], self.stem(x)
        for stage, side in zip(self.stages, self.sides, strict=True):
            maps.append(side(x := stage(x)))
        for i in (2, 1, 0):
            maps[i] = maps[i] + functional.interpolate(maps[i + 1], maps[i].shape[2:])
        return maps

    def proposals(self, x: Tensor, maps: list[Tensor]) -> Tensor:
        found = []
        for level, (each, stride) in enumerate(zip(maps, self.strides, strict=True)):
            rows = self.proposer(each).permute(0, 2, 3, 1).reshape(-1, 5)
            halves = stride * torch.tensor([[5.6, 2.8], [4, 4], [2.8, 5.6]])
            anchors = places(x, stride).repeat(1, 2)[:, None] + torch.cat([-halves, halves], 1)
            k = torch.cat([torch.tensor([1000]), torch._shape_as_tensor(rows)[:1]]).min()
            scores, best = rows[:, 0].topk(k)
            boxes = decoded(rows[:, 1:], anchors.reshape(-1, 4), x)[best]
            found.append((boxes, scores.sigmoid(), torch.full_like(best, level)))
        boxes, scores, levels = (torch.cat(each) for each in zip(*found, strict=True))
        return boxes[survivors(boxes, scores, levels, 0, 0.7)[:1000]]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        boxes = self.proposals(x, maps := self.pyramid(x))
        areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        levels = (2 + (areas.sqrt() / 224).log2()).floor().clamp(0, 3).long()
        pooled = x.new_zeros(boxes.shape[0], self.sides[0].out_channels, 7, 7)
        for level, (each, stride) in enumerate(zip(maps, self.strides, strict=True)):
            (own,) = torch.where(levels == level)
            crops = Align.apply(each, boxes[own], torch.zeros_like(own), 1 / stride)
            pooled = pooled.scatter(0, own.view(-1, 1, 1, 1).expand_as(crops), crops)
        rows = self.head(pooled).view(-1, self.classes, 5)
        scores = rows[..., 0].softmax(1)[:, 1:]
        labels = torch.arange(1, self.classes).expand_as(scores).flatten()
        boxes, scores = decoded(rows[:, 1:, 1:], boxes[:, None], x).reshape(-1, 4), scores.flatten()
        best = survivors(boxes, scores, labels, 0.2, 0.5)[:100]
        return boxes[best], scores[best], labels[best]


def picture(height: int, width: int) -> Tensor:
    torch.manual_seed(0)
    return functional.interpolate(torch.randn(1, 3, 24, 24), (height, width), mode="bicubic")


def untrained(kind: type[nn.Module]) -> nn.Module:
    """Each layer is scaled to a set variance, so that scores neither tie nor saturate."""

    def rescale(layer: Any, _: Any, y: Tensor) -> Tensor:
        # Near 0 SiLU grows faster than its input, which many layers would compound.
        factor = (1 if layer.bias is not None else 8) / y.std().clamp(min=0.1)
        for parameter in layer.parameters():
            parameter.data *= factor
        return y * factor

    x, net = picture(480, 640), kind().eval()
    layers = (each for each in net.modules() if isinstance(each, nn.Conv2d | nn.Linear))
    hooks = [layer.register_forward_hook(rescale) for layer in layers]
    net(x)
    for hook in hooks:
        hook.remove()
    return net


def mismatch(ours: Arrays, theirs: Arrays) -> float:
    """Return how far each detection is from the other engine's nearest, but for the worst 2%.

    A rounding can swap two scores, or move one across a threshold.
    """
    a, b = (
        np.column_stack([boxes.reshape(-1, 4) / theirs[0].max(), scores.ravel(), labels.ravel()])
        for boxes, scores, labels in (ours, theirs)
    )
    distances = np.abs(a[:, None] - b).max(2)
    return float(np.max([np.quantile(distances.min(axis), 0.98) for axis in (0, 1)]))


def exported(
    name: str, title: str, build: Callable[[], nn.Module], size: tuple[int, int], folder: Path
) -> Case:
    @torch.no_grad()
    def write(path: str) -> None:
        free = {"x": {2: "height", 3: "width"}}
        options: dict[str, Any] = {"input_names": ["x"], "dynamic_axes": free, "opset_version": 17}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(build().eval(), (picture(256, 320),), path, dynamo=False, **options)

    path = made(folder / f"{name}.onnx", write)
    inputs = {"x": picture(*size).numpy()}
    return one_call(f"{title}, {size[0]}x{size[1]}", path, inputs, error=mismatch)


EXPORTED = {
    "detr": ("DETR ResNet-50 with TopK", Detr, (480, 640)),
    "yolo": ("YOLOv8n with NMS", partial(untrained, YoloBoxes), (640, 640)),
    "two_stages": ("A small Faster R-CNN", partial(untrained, TwoStages), (480, 640)),
}
CASES = {name: partial(exported, name, *each) for name, each in EXPORTED.items()}
