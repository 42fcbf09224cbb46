"""Well-known networks. The ResNets have the names of parameters that their checkpoints use."""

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


def with_swish(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    return nn.Sequential(*normalised(inputs, outputs, kernel, stride, groups), nn.SiLU(True))


class Gated(nn.Module):
    """EfficientNet's block: an inverted one, with a gate for each channel."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide, few = inputs * expansion, inputs // 4
        widen = with_swish(inputs, wide, 1) if expansion > 1 else nn.Identity()
        self.filter = nn.Sequential(widen, with_swish(wide, wide, kernel, stride, wide))
        excite = [nn.Conv2d(wide, few, 1), nn.SiLU(), nn.Conv2d(few, wide, 1), nn.Sigmoid()]
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *excite)
        self.narrow = nn.Sequential(*normalised(wide, outputs, 1))
        self.shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.filter(x)
        y = self.narrow(y * self.gate(y))
        return x + y if self.shortcut else y


def efficientnet_b0() -> nn.Module:
    model, channels = nn.Sequential(with_swish(3, 32, 3, 2)), 32
    widths, depths = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    kernels, strides = (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 2, 1, 2, 1)
    for width, depth, kernel, stride in zip(widths, depths, kernels, strides, strict=True):
        for index in range(depth):
            model.append(
                Gated(channels, width, kernel, 1 if index else stride, 6 if width > 16 else 1)
            )
            channels = width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return model.extend([with_swish(channels, 1280, 1), *head])


class Level(nn.Module):
    """One level of a U-Net, with those below it."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()

        def twice(inputs: int) -> nn.Module:
            first, second = normalised(inputs, width, 3), normalised(width, width, 3)
            return nn.Sequential(*first, nn.ReLU(True), *second, nn.ReLU(True))

        self.down, self.depth = twice(inputs), depth
        if depth:
            up = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.below = nn.Sequential(nn.MaxPool2d(2), Level(width, 2 * width, depth - 1), up)
            self.join = twice(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.join(torch.cat([x, self.below(x)], 1)) if self.depth else x


def unet() -> nn.Module:
    return nn.Sequential(Level(3, 32, 4), nn.Conv2d(32, 2, 1))


class Partial(nn.Module):
    """YOLOv8's block: half the channels go through bottlenecks, and every stage is joined."""

    def __init__(self, inputs: int, outputs: int, depth: int, shortcut: bool) -> None:
        super().__init__()
        half, self.shortcut = outputs // 2, shortcut
        self.first, self.last = (
            with_swish(inputs, outputs, 1),
            with_swish((2 + depth) * half, outputs, 1),
        )
        pairs = (
            nn.Sequential(with_swish(half, half, 3), with_swish(half, half, 3))
            for _ in range(depth)
        )
        self.stages = nn.ModuleList(pairs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for stage in self.stages:
            parts.append(parts[-1] + stage(parts[-1]) if self.shortcut else stage(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """YOLOv8n, as far as the boxes' bins and the classes' scores at each place."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(with_swish(width // 2, width, 3, 2), Partial(width, width, depth, True))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        ]
        self.fine = nn.Sequential(with_swish(3, 16, 3, 2), *stages[:2])
        self.middle, self.coarse = stages[2], nn.Sequential(stages[3], with_swish(256, 128, 1))
        self.pool, self.pooled = nn.MaxPool2d(5, 1, 2), with_swish(512, 256, 1)
        self.up, self.down = (
            nn.Upsample(scale_factor=2),
            nn.ModuleList(with_swish(n, n, 3, 2) for n in (64, 128)),
        )
        sizes = ((384, 128), (192, 64), (192, 128), (384, 256))
        self.joins = nn.ModuleList(Partial(*size, 1, False) for size in sizes)
        self.heads = nn.ModuleList(
            nn.Sequential(with_swish(width, n, 3), with_swish(n, n, 3), nn.Conv2d(n, n, 1))
            for width in (64, 128, 256)
            for n in (64, 80)
        )

    def forward(self, x: Tensor) -> Tensor:
        middle = self.middle(fine := self.fine(x))
        pyramid = [self.coarse(middle)]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        coarse = self.pooled(torch.cat(pyramid, 1))
        middle = self.joins[0](torch.cat([self.up(coarse), middle], 1))
        fine = self.joins[1](torch.cat([self.up(middle), fine], 1))
        middle = self.joins[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.joins[3](torch.cat([self.down[1](middle), coarse], 1))
        found = [
            torch.cat([self.heads[2 * i](level), self.heads[2 * i + 1](level)], 1).flatten(2)
            for i, level in enumerate((fine, middle, coarse))
        ]
        return torch.cat(found, 2)


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        wide = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        self.feed = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        q, k, v = self.project(x).reshape(batch, tokens, 3, -1, 64).permute(2, 0, 3, 1, 4).unbind()
        heads = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.mix(heads.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.feed(x)


class Vit(nn.Module):
    """ViT-S/16."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token, self.places = (nn.Parameter(torch.randn(1, n, width)) for n in (1, 197))
        self.blocks = nn.Sequential(*(Encoder(width) for _ in range(12)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 1000)

    def forward(self, x: Tensor) -> Tensor:
        tokens = [self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)]
        return self.head(self.blocks(torch.cat(tokens, 1) + self.places)[:, 0])


def alternating() -> nn.Module:
    """Every other operation is one that hlprims leaves to PyTorch, which runs it in parallel."""
    pairs = ([nn.Conv2d(64, 64, 3, padding=1), nn.Softshrink()] for _ in range(12))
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
