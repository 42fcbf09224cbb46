"""The classic image classifiers, with the names of parameters that their checkpoints use."""

from collections import OrderedDict

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    """Two 3x3 convolutions, or a bottleneck of three, and the shortcut around them."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        basic = [(inputs, width, 3, stride), (width, width, 3, 1)]
        narrow = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        layers = narrow if bottleneck else basic
        self.depth, self.outputs = len(layers), layers[-1][1]
        for number, layer in enumerate(layers, 1):
            conv, norm = normalised(*layer)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
        self.downsample = nn.Identity()
        if stride > 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(*normalised(inputs, self.outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number == self.depth:
                y += self.downsample(x)
            y = y.relu_()
        return y


class Inverted(nn.Sequential):
    """MobileNetV2's block: widen, filter each channel, and narrow."""

    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        wide = inputs * expansion
        widen = [*normalised(inputs, wide, 1), nn.ReLU6(True)] if expansion > 1 else []
        depthwise = [*normalised(wide, wide, 3, stride, groups=wide), nn.ReLU6(True)]
        super().__init__(*widen, *depthwise, *normalised(wide, outputs, 1))
        self.shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) if self.shortcut else super().forward(x)


def normalised(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def resnet(depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    parts = OrderedDict(zip(("conv1", "bn1"), normalised(3, 64, 7, 2), strict=True))
    parts.update(relu=nn.ReLU(True), maxpool=nn.MaxPool2d(3, 2, 1))
    channels = 64
    for stage, depth in enumerate(depths):
        blocks = parts[f"layer{stage + 1}"] = nn.Sequential()
        for index in range(depth):
            stride = 2 if stage and not index else 1
            blocks.append(Residual(channels, 64 << stage, stride, bottleneck))
            channels = blocks[-1].outputs
    parts.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, 1000))
    return nn.Sequential(parts)


def resnet18() -> nn.Module:
    return resnet((2, 2, 2, 2), bottleneck=False)


def resnet34() -> nn.Module:
    return resnet((3, 4, 6, 3), bottleneck=False)


def resnet50() -> nn.Module:
    return resnet((3, 4, 6, 3), bottleneck=True)


def vgg16() -> nn.Module:
    model, channels = nn.Sequential(), 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            model.extend([nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(True)])
            channels = width
        model.append(nn.MaxPool2d(2))
    model.append(nn.Flatten())
    for inputs in (512 * 7 * 7, 4096):
        model.extend([nn.Linear(inputs, 4096), nn.ReLU(True), nn.Dropout()])
    return model.append(nn.Linear(4096, 1000))


def mobilenet_v2() -> nn.Module:
    model, channels = nn.Sequential(*normalised(3, 32, 3, 2), nn.ReLU6(True)), 32
    widths, depths = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    for width, depth, stride in zip(widths, depths, (1, 2, 2, 2, 1, 2, 1), strict=True):
        for index in range(depth):
            model.append(Inverted(channels, width, 1 if index else stride, 6 if width > 16 else 1))
            channels = width
    model.extend([*normalised(channels, 1280, 1), nn.ReLU6(True), nn.AdaptiveAvgPool2d(1)])
    return model.extend([nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, 1000)])


def alternating() -> nn.Module:
    """Every other operation is one that hlprims leaves to PyTorch, which runs it in parallel."""
    pairs = ([nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64)] for _ in range(12))
    return nn.Sequential(nn.Conv2d(3, 64, 4, 4), *(layer for pair in pairs for layer in pair))


def initialised(model: nn.Module) -> nn.Module:
    """Draw weights that keep the signal alive to the last layer, so that checks can fail."""
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1)
            nn.init.normal_(module.bias, std=0.1)
    return model
