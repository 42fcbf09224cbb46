"""What `make bench` measures: one row of the performance page for each suite."""

import re
from dataclasses import dataclass

import sweep

COLUMNS = (("avx512", 1), ("avx512", 2), ("avx2", 1), ("sse41", 1))
WIDEST = COLUMNS[:2]
ALONE = (COLUMNS[0], *COLUMNS[2:])
FIRST = COLUMNS[:1]


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    arguments: str
    """For `hlprims bench`, with `@name` for `--batch benchmarks/shapes/name.txt`, `RANDOM` for
    the layers of `sweep.py`, and `BLOCKED` for the target's own blocked layout."""
    columns: tuple[tuple[str, int], ...] = COLUMNS
    charted: str = ""
    """Its label in the README's chart, if it is there."""

    @property
    def words(self) -> list[str]:
        text = self.arguments.replace("RANDOM", " ".join(sweep.layers()))
        return re.sub(r"@(\w+)", r"--batch benchmarks/shapes/\1.txt", text).split()


FUSED = "--bias --post relu"
DIRECT = f"conv @resnet50 @vgg16 {FUSED} --algorithm direct"
ONEDNN = "--peer onednn"
EAGER = "--layout plain --peer torch"
BACKWARD = {"data": "conv_backward_data", "weights": "conv_backward_weights"}
PASSES = {"forward": f"conv {FUSED}", **{f"backward {k}": op for k, op in BACKWARD.items()}}
POOLS = {
    "max": "max_pool",
    "max backward": "max_pool_backward",
    "average": "avg_pool",
    "average backward": "avg_pool_backward",
}


def _slug(text: str) -> str:
    return re.sub(r"\W+", "-", text)


DENSE = [
    Suite("conv", "Forward", f"{DIRECT} {ONEDNN}", charted="Direct convolution (oneDNN)"),
    Suite("conv-16", "Forward, batch 16", f"{DIRECT} --mb 16 {ONEDNN}", FIRST),
    Suite("conv-plain", "Forward, plain data", f"{DIRECT} {EAGER}", FIRST),
    *(
        Suite(
            f"conv-{side}{suffix}",
            f"Backward {side}, batch {batch}",
            f"{op} @resnet50 --algorithm direct --mb {batch} {ONEDNN}",
            columns,
        )
        for side, op in BACKWARD.items()
        for batch, suffix, columns in [(1, "", COLUMNS), (16, "-16", FIRST)]
    ),
]

SWEEP = [
    Suite(
        f"sweep-{_slug(name)}",
        name.capitalize(),
        f"{op} RANDOM --algorithm direct {ONEDNN}",
        ALONE,
    )
    for name, op in PASSES.items()
]

UNUSUAL = [
    Suite(f"unusual-{_slug(name)}", name.capitalize(), f"{op} {EAGER}", FIRST)
    for name, op in {
        **{name: f"{op.split()[0]} @unusual" for name, op in PASSES.items()},
        **{f"pooling, {name}": f"{op} @unusual_pool" for name, op in POOLS.items()},
    }.items()
]

WINOGRAD = [
    *(
        Suite(
            f"winograd-{_slug(name)}",
            name.capitalize(),
            f"{op} @3x3 {ONEDNN}",
            charted="3x3 convolution (oneDNN)" * (name == "forward"),
        )
        for name, op in PASSES.items()
    ),
    *(
        Suite(
            f"sequence-{file}",
            f"All of {network}'s convolutions in sequence",
            f"conv @{file} {FUSED} --sequence --seconds 2 {ONEDNN}",
            WIDEST,
        )
        for file, network in [("vgg16", "VGG-16"), ("resnet50", "ResNet-50")]
    ),
]

DEPTHWISE = [
    Suite(
        f"depthwise-{_slug(name)}{suffix}",
        f"{name.capitalize()}{variant}",
        f"{op} @depthwise3x3 {flags}",
        columns,
        "3x3 depthwise convolution (oneDNN)" * (name == "forward" and not suffix),
    )
    for name, op in PASSES.items()
    for suffix, variant, flags, columns in [
        ("", "", f"--layout BLOCKED {ONEDNN}", COLUMNS),
        ("-16", ", batch 16", f"--layout BLOCKED --mb 16 {ONEDNN}", FIRST),
        ("-last", ", both channels-last", "--peer onednn-channels-last", FIRST),
        ("-plain", ", plain data", EAGER, FIRST),
    ]
]
DEPTHWISE += [
    Suite(
        f"depthwise-{_slug(name)}-every-kernel",
        f"{name.capitalize()}, with 5x5 and 7x7",
        f"{op} @depthwise --layout BLOCKED {ONEDNN}",
        FIRST,
    )
    for name, op in PASSES.items()
]

POOLING = [
    *(
        Suite(
            f"pool-{_slug(name)}{suffix}",
            f"{name.capitalize()}{variant}",
            f"{op} @pool {flags} {ONEDNN}",
            columns,
            "Max pooling (oneDNN)" * (name == "max" and not suffix),
        )
        for suffix, variant, flags, columns in [
            ("", "", "", COLUMNS),
            ("-bfloat16", ", bfloat16", "--dtype bfloat16", WIDEST),
        ]
        for name, op in POOLS.items()
    ),
    *(
        Suite(
            f"roi-{method}",
            f"ROI {method}",
            f"roi_pool @roi --method {method} --peer openvino",
            WIDEST,
            "ROI max pooling (OpenVINO)" * (method == "max"),
        )
        for method in ("max", "bilinear")
    ),
]

GEMM = [
    Suite(
        "gemm",
        "float32",
        f"gemm @gemm {ONEDNN} --peer openblas",
        WIDEST,
        "GEMM (oneDNN, OpenBLAS)",
    ),
    Suite("gemm-float64", "float64", "gemm @gemm --dtype float64 --peer openblas", WIDEST),
    Suite(
        "gemm-blocked",
        "Blocked",
        "blocked_gemm 256x256:256x256 1024x1024:1024x1024 2048x2048:2048x2048 --beta 1 "
        "--peer libxsmm",
        WIDEST,
    ),
    Suite(
        "gemm-peak",
        "Share of the FMA peak",
        "gemm 1024x1024:1024x1024 2048x2048:2048x2048 4096x4096:4096x4096",
        ALONE,
    ),
]

NARROW = [
    Suite(
        f"{kind}-{_slug(name)}",
        f"{kind}, {name}",
        f"{layers} {FUSED} {flags} --peer {peer}{second}",
        tuple((isa, 1) for isa in isas),
    )
    # The scale is no power of two, whose division would become a multiplication.
    for kind, isas, flags, second in [
        (
            "int8",
            ("avx512_vnni", "avx2"),
            "--post quantize(0.3) --dtype uint8 --scales channel",
            "",
        ),
        (
            "bfloat16",
            ("avx512_bf16", "avx512", "avx2"),
            "--dtype bfloat16",
            " --peer onednn-float32",
        ),
    ]
    for name, layers, peer in [
        ("dense", "conv @resnet50", "onednn-channels-last"),
        ("3x3", "conv @3x3", "onednn-channels-last"),
        ("depthwise", "conv @depthwise", "onednn-channels-last"),
        ("GEMM", "gemm @transformer --constant-b", "onednn"),
    ]
]

LAST = "--layout channels_last"
GROUPS = "group_norm @group_norm --groups 32 --affine"
MAPS = "1x96x56x56 1x3x224x224 1x256x200x200"
IN_ONEDNN_TOO = {
    "softmax": "softmax @softmax",
    "softmax over channels": "softmax 1x21x256x256 1x2x256x256 1x150x64x64 --axis 1",
    "layer norm": "layer_norm @layer_norm --affine",
    "group norm, plain": GROUPS,
    "group norm": f"{GROUPS} {LAST}",
    "mean of a map, plain": "reduce 1x768x7x7 1x96x112x112 --kind mean --axis 2,3",
    "GELU": "elementwise 1x197x3072 1x56x56x384 --post gelu",
    "nearest": "resize mb1ic256ih50oh100 mb1ic64ih37oh100",
    "linear": "resize @resize --mode linear",
    "linear, plain": "resize @resize --mode linear --layout plain",
}
IN_TORCH = {
    **IN_ONEDNN_TOO,
    "nearest, plain": f"{IN_ONEDNN_TOO['nearest']} --layout plain",
    "mean of a map": f"reduce 1x768x7x7 1x96x112x112 --kind mean --axis 2,3 {LAST}",
    "sum over tokens": "reduce 8x128x768 1x4096x4096 --axis 1",
    "maximum of a row": "reduce 1x12x197x197 1000x91 --kind max",
    "sum of all": "reduce 2000x2000 197x768 --axis 0,1",
    "residual": "elementwise 1x197x768 1x256x200x200 --post add",
    "gate and residual": f"elementwise 1x96x56x56:1x96x1x1 1x672x7x7:1x672x1x1 {LAST} "
    "--post mul --post add",
    "to channels-last": f"elementwise {MAPS} --to channels_last",
    "from channels-last": f"elementwise {MAPS} {LAST} --to plain",
    "transpose": "elementwise 1000x1000 2048x2048 768x197 --layout ba --to plain",
    "attention": "attention @attention --packed",
    "causal attention": "attention 1x12x128x64 1x12x1024x64 --causal",
    "one query": "attention @cache",
}
LAYERS = [
    Suite(
        f"layers-{_slug(name)}-{peer}",
        name[0].upper() + name[1:] + more,
        f"{command} --peer {peer}",
        FIRST,
    )
    for peer, more, commands in [
        ("torch", "", IN_TORCH),
        ("onednn", ", against oneDNN", IN_ONEDNN_TOO),
        ("openvino", ", against OpenVINO", {"RoIAlign": "roi_align @roi_align --sampling-ratio 2"}),
    ]
    for name, command in commands.items()
]

TABLES = {
    "dense": DENSE,
    "sweep": SWEEP,
    "unusual": UNUSUAL,
    "winograd": WINOGRAD,
    "depthwise": DEPTHWISE,
    "pooling": POOLING,
    "gemm": GEMM,
    "narrow": NARROW,
    "layers": LAYERS,
}
