"""Direct convolution along one long row, which the threads cut into bands at run time."""

from dataclasses import replace

import pytest
from support import check, inner_loops, job_of


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_sums_stay_in_registers(dynamic):
    layer, options = ("conv", "mb1ic64iw4001oc64kw7pw3", "avx2"), {"dynamic": dynamic}
    knobs = job_of(*layer, **options)[1].knobs
    loop = max(inner_loops(*layer, **options), key=lambda loop: loop.fmas)
    assert loop.fmas == knobs.pixels * knobs.vectors * knobs.unroll
    assert not loop.spills and not loop.stores


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("conv", "mb2ic24iw103oc32kw7dw2pw9", {"bias": True, "post": ["add"]}),
        ("conv", "mb1ic32ih3iw5oc32kh3ph1", {"layout": "plain", "to": "channels_last"}),
        ("conv_backward_data", "mb1ic16iw27oc16kw1sw2", {}),
        ("conv", "mb1ic32iw31oc32kw3pw1", {"precision": "int16"}),
        ("conv", "mb1ic16iw31oc16kw3pw1", {"dtype": "uint8"}),
    ],
)
def test_a_last_tile_overhangs_into_zeros(name, text, options):
    options = options | {"dynamic": True, "algorithm": "direct"}
    knobs = replace(job_of(name, text, **options)[1].knobs, columns=3)
    check(name, text, schedule=knobs, **options)
