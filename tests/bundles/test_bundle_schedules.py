"""Which targets of a bundle get a schedule. Nothing here is compiled."""

from dataclasses import replace

import pytest

import hlprims as hp
from hlprims.bundles import spec

KERNEL = """
name = "net"
targets = ["sse41", "avx2", "avx512", "avx512_vnni"]
[[kernel]]
name = "edge"
op = "conv"
problem = "ic12ih20oc40kh3ph1"
algorithm = "direct"
"""
FILE = """
import hlprims as hp
def general(stages, knobs): pass
tile = hp.schedules.ConvSchedule(2, 1)
pinned = hp.schedules.CustomSchedule(general, tile)
def printed(stages): pass
printed.knobs = tile
"""
TILE = hp.schedules.ConvSchedule(2, 1)


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    def read(line):
        (tmp_path / "mine.py").write_text(FILE)
        (tmp_path / "kernels.toml").write_text(KERNEL + line)
        return spec.read(tmp_path / "kernels.toml").kernels[0].jobs

    monkeypatch.setattr(spec.cpu, "choose_isa", lambda _: "avx2")
    return read


@pytest.mark.parametrize("text", ["ConvSchedule(2, vectors=1)", "mine.py:tile"])
def test_knobs_are_for_the_target_that_this_cpu_runs(jobs, text):
    usual = jobs("")
    assert jobs(f'schedule = "{text}"') == usual | {"avx2": replace(usual["avx2"], knobs=TILE)}


def test_some_knobs_change_the_rules_and_a_table_names_targets(jobs):
    usual = {target: job.knobs for target, job in jobs("").items()}
    for line in ('schedule = "rows=7"', "schedule = { rows = 7 }"):
        assert jobs(line)["avx2"].knobs == replace(usual["avx2"], rows=7) != usual["avx2"]
    found = jobs('schedule.sse41 = "source"\nschedule.avx512 = { rows = 7 }')
    assert found["sse41"].origin == "from the source kernel"
    assert found["avx2"].knobs == usual["avx2"]
    assert found["avx512"].knobs == replace(usual["avx512"], rows=7)


def test_a_function_serves_all_targets_and_its_knobs_one(jobs):
    assert all(job.custom for job in jobs('schedule = "mine.py:general"').values())
    found = jobs('schedule = "mine.py:pinned"')
    assert all(job.custom for job in found.values())
    assert [target for target, job in found.items() if job.knobs == TILE] == ["avx2"]
    # Printed directives have the numbers of their knobs in them.
    found = jobs('schedule = "mine.py:printed"')
    assert [(target, job.knobs) for target, job in found.items() if job.custom] == [("avx2", TILE)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('schedule = "sauce"', "a schedule must be"),
        ("schedule = 3", "a schedule must be"),
        ('schedule = "ConvSchedule(8, 4)"', "on avx2: a tile of .* registers"),
        ('schedule = "ConvSchedul(2, 1)"', "did you mean 'ConvSchedule'"),
        ('schedule = "yours.py:general"', "there is no file"),
        ('schedule = "mine.py:hp"', "must be knobs, a function"),
        ('schedule.generic = "source"', "a schedule's target must be one of"),
    ],
)
def test_a_wrong_schedule_names_its_kernel(jobs, line, message):
    with pytest.raises((TypeError, ValueError), match=f"kernel 'edge'.*{message}"):
        jobs(line)
