"""A primitive from outside the package gets all that ours do."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import python

import hlprims
from hlprims import extend
from hlprims.engine.registry import PRIMITIVES

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[1] / "examples/pixel_shuffle.py"
CALL = """
x = np.arange(8, dtype="f").reshape(1, 4, 1, 2)
print(pixel_shuffle(x, 2).ravel().astype(int).tolist())
"""
BY_WORKERS = """
from functools import partial
list(hp.plan_all([partial(pixel_shuffle, np.ones((1, 4, 1, 2), "f"), 2)]))
"""
SHUFFLED, TRANSPOSED = "[0, 2, 1, 3, 4, 6, 5, 7]", "[0, 4, 1, 5, 2, 6, 3, 7]"
RIGHT, WRONG = "(c * r + y % r) * r + x % r", "(c * r + x % r) * r + y % r"
EVERYTHING = """
import os, pickle
from hlprims import explore
folder = os.environ["HLPRIMS_CACHE_DIR"]
x = np.random.default_rng(0).random((2, 18, 5, 11), "f")
expected = np.zeros((2, 2, 15, 33), "f")
for channel in range(18):
    expected[:, channel // 9, channel // 3 % 3 :: 3, channel % 3 :: 3] = x[:, channel]
plan = hp.plan(pixel_shuffle, x[:1], 3)
assert np.array_equal(pickle.loads(pickle.dumps(plan))(x), expected)
assert explore.attempt(explore.problem("pixel_shuffle", "mb1ic8ih9iw20r2")).seconds > 0
assert explore.tune(plan, 1).tried > 0
assert explore.read_log()[-1]["op"] == "pixel_shuffle"
bundle = hp.load(hp.build({"up": plan}, folder + "/bundle", targets=["generic"]))
assert np.array_equal(bundle.up(x), expected)
"""


@pytest.mark.parametrize(
    "start",
    ["from pixel_shuffle import pixel_shuffle", EXAMPLE.read_text()],
    ids=["module", "notebook"],
)
def test_it_is_planned_checked_tuned_and_bundled(start, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    python(start + EVERYTHING, PYTHONPATH=path_with(tmp_path), HLPRIMS_CACHE_DIR=tmp_path)


ANY_WIDTH = """
    def with_dynamic_sizes(self):
        return replace(self, dynamic=("mb", "iw", "ow"))

    def resized(self, sizes):
        width = sizes.get("iw", self.shape[2])
        return replace(super().resized(sizes), shape=(*self.shape[:2], width))

    def _inputs(self):"""
AT_ANY_WIDTH = """
import os
plan = hp.plan(pixel_shuffle, np.ones((1, 4, 1, 2), "f"), 2, dynamic=["iw"])
assert "any size:  mb, iw\\n" in str(plan)
folder = os.environ["HLPRIMS_CACHE_DIR"] + "/bundle"
bundle = hp.load(hp.build({"up": plan}, folder, targets=["generic"]))
for width in (1, 37, 5):
    x = np.arange(8 * width, dtype="f").reshape(2, 4, 1, width)
    expected = x.reshape(2, 1, 2, 2, width).swapaxes(3, 4).reshape(2, 1, 2, -1)
    assert np.array_equal(plan(x), expected) and np.array_equal(bundle.up(x), expected)
"""


def test_a_size_follows_from_another_by_plain_arithmetic(tmp_path):
    source = EXAMPLE.read_text().replace("import dataclass", "import dataclass, replace")
    for label in ("iw", "ow"):
        source = source.replace('labels=("mb",)', f'labels=("mb", "", "", "{label}")', 1)
    source = source.replace("\n    def _inputs(self):", ANY_WIDTH)
    python(source + AT_ANY_WIDTH, HLPRIMS_CACHE_DIR=tmp_path)


def path_with(folder):
    return f"{folder}:{Path(hlprims.__file__).parents[1]}"


def test_its_kernels_are_cached_until_its_file_is_edited(tmp_path):
    def run(source):
        (tmp_path / "pixel_shuffle.py").write_text(source)
        where = {"PYTHONPATH": path_with(tmp_path), "HLPRIMS_CACHE_DIR": tmp_path}
        done = python("from pixel_shuffle import *" + CALL, PYTHONDONTWRITEBYTECODE=1, **where)
        return done.stdout.strip(), len(list(tmp_path.glob("kernels/*.so")))

    source = EXAMPLE.read_text()
    assert run(source) == run(source) == (SHUFFLED, 1)
    assert run(source.replace(RIGHT, WRONG)) == (TRANSPOSED, 2)


def test_a_notebook_that_redefines_the_algorithm_is_checked_afresh():
    source = EXAMPLE.read_text()
    edited = source[source.index("def algorithm") : source.index("def nest")].replace(RIGHT, WRONG)
    attempt = '\nexplore.attempt(explore.problem("pixel_shuffle", "mb1ic4ih3iw3r2"))\nprint(1)\n'
    done = python(f"{source}from hlprims import explore{attempt}{edited}{attempt}", check=False)
    assert done.stdout.split() == ["1"] and "WrongResultError" in done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "hlprims has a primitive named 'reorder'"),
        ({"name": "my op */"}, "name must be such as"),
        ({"name": "mine", "schedules": (print,)}, "tuple of classes of Knobs"),
    ],
)
def test_a_bad_entry_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        extend.register(replace(PRIMITIVES["reorder"], **changes))


def test_two_primitives_with_the_same_class_names_keep_their_own_kernels(tmp_path):
    source = EXAMPLE.read_text()
    (tmp_path / "one.py").write_text(source)
    (tmp_path / "two.py").write_text(
        source.replace(RIGHT, WRONG).replace('"pixel_shuffle"', '"two"')
    )
    code = f"from one import *{CALL}from two import *{CALL}"
    assert python(code, PYTHONPATH=path_with(tmp_path)).stdout.splitlines() == [
        SHUFFLED,
        TRANSPOSED,
    ]


@pytest.mark.parametrize(
    "call",
    [
        CALL,
        BY_WORKERS,
    ],
    ids=["here", "by workers"],
)
def test_an_edit_between_import_and_call_does_not_reach_the_cache(call, tmp_path):
    path, source = tmp_path / "pixel_shuffle.py", EXAMPLE.read_text()
    where = {
        "PYTHONPATH": path_with(tmp_path),
        "HLPRIMS_CACHE_DIR": tmp_path,
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    path.write_text(source)
    edit = f"open({str(path)!r}, 'w').write({source.replace(RIGHT, WRONG)!r})"
    python(f"from pixel_shuffle import *\n{edit}\n{call}", **where)
    assert python("from pixel_shuffle import *" + CALL, **where).stdout.strip() == TRANSPOSED
    path.write_text(source)
    assert python("from pixel_shuffle import *" + CALL, **where).stdout.strip() == SHUFFLED


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("Stages((result,))", "Stages((result, result))", "results have [4, 4] axes"),
        ("extend.Stages((result,))", "result", "must return Stages"),
        ('{"x": x}, (', '{"x": x, "w": x}, (', "must have the arrays ['x']"),
        ("factor: int\n", "factor: int = field(repr=False)\n", "PixelShuffle.factor needs a repr"),
        ('shape), labels=("mb",)', 'shape), labels="mb"', "with labels such as"),
        ("def default(", "def rule(", "ShuffleSchedule lacks default"),
        ("extend.register(", "(", "pass its entry to register"),
    ],
)
def test_a_newcomers_slip_is_named(right, wrong, message):
    source = "from dataclasses import field\n" + EXAMPLE.read_text().replace(right, wrong)
    assert message in python(source + CALL, check=False).stderr
