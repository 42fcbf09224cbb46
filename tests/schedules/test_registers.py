"""No default schedule spills in its inner loop, on any target."""

import random
from dataclasses import replace

import pytest
from support import LAYOUTS, X86, job_of

from hlprims.generators import assembly, pipeline
from hlprims.schedules.microkernel import Tile, fitting
from hlprims.schedules.targets import TARGETS

pytestmark = pytest.mark.slow

SEEDS = range(16)
PASSES = ["conv", "conv", "conv_backward_data", "conv_backward_weights"]

NAMED = [
    ("conv", "mb1ic768ih17oc160kh1", {}),
    ("conv", "mb1ic3ih224oc64kh7sh2ph3", {"algorithm": "direct", "bias": True, "post": ["relu"]}),
    ("conv", "g4mb1ic128ih28oc128kh3ph1", {"post": ["add", "gelu"]}),
    ("conv", "mb1ic8192ih7oc64kh3ph1", {"algorithm": "direct"}),
    ("gemm", "196x384:384x1536", {"constant_b": True, "beta": "1", "post": ["gelu"]}),
    ("gemm", "1024x144:144x288", {"constant_b": True, "post": ["swish"]}),
    ("roi_pool", "mb1ic256ih50oh7rois16", {}),
]


def ordinary_layer(seed):
    rng = random.Random(seed)
    inputs, outputs = (rng.choice([8 * rng.randint(2, 150), rng.randint(16, 70)]) for _ in range(2))
    kind, kernel = (
        rng.choice(["dense", "dense", "depthwise", "pool", "gemm"]),
        rng.choice([1, 3, 3, 5]),
    )
    if kind == "gemm":
        options = rng.choice([{}, {"constant_b": True}, {"transposed": "b"}, {"dtype": "int16"}])
        return "gemm", f"{rng.randint(1, 600)}x{inputs}:{inputs}x{outputs}", options
    kernel = kernel if kind == "dense" else max(kernel, 3)
    window = f"ih{rng.randint(7, 80)}kh{kernel}sh{rng.choice([1, 1, 2])}ph{kernel // 2}"
    options = {"layout": rng.choice([*LAYOUTS, "channels_last"]), "dynamic": rng.random() < 0.15}
    if kind == "pool":
        name = rng.choice(["max_pool", "avg_pool", "avg_pool_backward", "max_pool_backward"])
        return name, f"mb1ic{inputs}{window}", options
    channels = f"ic{inputs}oc{outputs}" if kind == "dense" else f"g{inputs}ic{inputs}oc{inputs}"
    options["algorithm"] = rng.choice(["auto", "direct"])
    return rng.choice(PASSES), f"mb1{channels}{window}", options


@pytest.mark.parametrize("isa", X86)
@pytest.mark.parametrize("layer", [*NAMED, *map(ordinary_layer, SEEDS)], ids=str)
def test_no_default_schedule_spills_in_its_inner_loop(layer, isa):
    name, text, options = layer
    _, job = job_of(name, text, isa, **options)
    loop = assembly.hottest(pipeline.emit(job.nominal(), "kernel", "assembly").decode())
    # Pooling along a plain row on SSE4.1 may reload one constant: its mask for the padding.
    allowed = isa == "sse41" and getattr(job.knobs, "along_rows", False)
    assert loop.instructions and loop.spills <= allowed, job.knobs


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_nor_does_a_tile_that_another_cpus_caches_would_choose(isa):
    """The layers above get only the tiles that suit the target's usual caches."""
    target, (_, job) = TARGETS[isa], job_of("conv", "mb1ic768ih17oc160kh1", isa)
    for tile in fitting(target.conv.tiles, target):
        if tile.vectors in (2, 3, 4) and 0 <= target.registers - tile.registers(target) <= 4:
            knobs = replace(job.knobs, pixels=tile.broadcasts, vectors=tile.vectors, prefetch=True)
            knobs = replace(knobs, unroll=tile.unroll(target.conv.unroll, target, True))
            code = pipeline.emit(replace(job, knobs=knobs).nominal(), "kernel", "assembly")
            loop = assembly.hottest(code.decode())
            assert loop.fmas and not loop.spills and not loop.stores, knobs


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize("pixels", [35, 49, 59, 169])
def test_nor_does_a_last_tile_that_lacks_a_pixel_make_the_others_spill(pixels, isa):
    _, job = job_of("conv", f"mb1ic512ih1iw{pixels}oc512kh1kw1", isa, bias=True, post=["relu"])
    loop = assembly.hottest(pipeline.emit(job.nominal(), "kernel", "assembly").decode())
    assert loop.fmas and not loop.spills, job.knobs


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_tile_that_a_target_lists_fits_its_registers(target):
    lists = [target.conv.tiles, target.conv.planar_tiles, target.conv_weights.tiles]
    lists += [target.winograd.tiles, target.gemm.tiles, target.gemm.dots]
    for tile in (Tile(*sides) for tiles in lists for sides in tiles):
        assert tile.registers(target) <= target.registers, tile
