"""Whatever text our readers are given, they return a result or say what is wrong."""

import contextlib
import io
import json
import re
import warnings
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hlprims.bundles import manifest, spec
from hlprims.cli import models, sample_files
from hlprims.cli.batch_files import Reader
from hlprims.engine import schedule_text, tuning_log
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.graph.named import Named, with_shapes, with_shared_sizes
from hlprims.problems.notation import Layer
from hlprims.schedules.targets import TARGETS

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/data/format1"
MANIFESTS = sorted(ROOT.glob(f"tests/data/**/{manifest.FILE}"))
INPUTS = [Named("ids", ("N", "L"), "int64"), Named("mask", ("N", "L"), "float32")]
PROBLEMS = [
    'g2mb1ic8oc4_id3ih9oh5kh3sh2dh0ph1kd1n"a*2"',
    "mb1ic64ih56oc64kh3ph1",
    "ic8ih9iw7kh3sh2",
    "mb1ic8ih9oh3rois4",
    "64x32:32x96",
    "1x2x3x4",
]
NUMBERS = ["0", "1", "-1", "7", "65536", "2147483647", "2147483648", "9" * 30, "1e999", "NaN"]
VALUES = [*NUMBERS, "true", "null", "[]", "{}", '""', '"x"', "[[]]", "0.5", "\0", "\n", "é", "٣"]

many = settings(max_examples=50 * settings().max_examples)


@st.composite
def damaged(draw, text):
    """Replace, drop or repeat a few words of a valid text, which gets further than noise does."""
    words = re.findall(r'"[^"\n]{0,12}"|\d+|[A-Za-z]+|.', text, re.DOTALL)
    places = [i for i, word in enumerate(words) if not word.isspace()]
    others = st.one_of(st.sampled_from(VALUES), st.sampled_from(words), st.text(max_size=3))
    for place in draw(st.lists(st.sampled_from(places), min_size=1, max_size=3)):
        words[place] = draw(st.sampled_from(NUMBERS) if words[place].isdigit() else others)
    return "".join(words)


def file_like(text):
    encodings = st.sampled_from(["utf-8"] * 5 + ["utf-8-sig", "utf-16"])
    return st.builds(str.encode, damaged(text), encodings) | st.binary(max_size=40)


@contextlib.contextmanager
def result_or_clear_error():
    """A clear error is one that our own code raised, with one line of text."""
    try:
        yield
    except (TypeError, ValueError) as error:
        trace = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        source = Path(trace.tb_frame.f_code.co_filename)
        assert "hlprims" in source.parts or source.name == "contextlib.py"
        assert "raise" in source.read_text().splitlines()[trace.tb_lineno - 1]
        assert len(str(error).splitlines()) == 1


@many
@given(text=st.sampled_from(PROBLEMS).flatmap(damaged) | st.text(max_size=20))
def test_problem_strings(text):
    for name in PRIMITIVES:
        with result_or_clear_error():
            Recipe.described(name, {"problem": text}).job(target=TARGETS["avx2"])


@many
@given(content=file_like("# layers\n--reset --mb=1,2 --batch=batch\n" + "\n".join(PROBLEMS)))
def test_batch_files(tmp_path, content):
    (tmp_path / "batch").write_bytes(content)
    with result_or_clear_error():
        for line in Reader("conv").read(tmp_path / "batch"):
            Layer.parse(line.text)


@many
@given(content=file_like((ROOT / "examples/c/kernels.toml").read_text()))
def test_specs(tmp_path, content):
    (tmp_path / "spec").write_bytes(content)
    with result_or_clear_error():
        spec.read(tmp_path / "spec")


@many
@given(
    content=st.one_of(*(file_like(path.read_text()) for path in MANIFESTS)), signed=st.booleans()
)
def test_manifests(tmp_path, content, signed):
    """Half of them get a right checksum again, or nothing past it would be tried."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        if signed:
            table = json.loads(content)
            table.pop("sha256", None)
            content = json.dumps(table | {"sha256": manifest._digest(table)}).encode()
    (tmp_path / manifest.FILE).write_bytes(content)
    with result_or_clear_error():
        manifest.read(tmp_path)


@many
@given(text=damaged("ids=1..8x32..640:32"))
def test_ranges_of_sizes(text):
    with result_or_clear_error():
        with_shared_sizes(INPUTS, with_shapes(INPUTS, dict([models._shape(text)])))


@many
@given(text=st.sampled_from(["pixels=6,vectors=2", "ConvSchedule(6, 2, rows=1)"]).flatmap(damaged))
def test_schedules(text):
    with result_or_clear_error():
        schedule_text.read(text)


@many
@given(save=st.sampled_from([np.savez, np.savez_compressed]), rng=st.randoms())
def test_files_of_samples(tmp_path, save, rng):
    """An archive has checksums, so what is read is what was saved."""
    arrays = {"ids": np.arange(12).reshape(3, 4), "mask": np.ones((3, 4), np.float32)}
    save(file := io.BytesIO(), **arrays)
    content = bytearray(file.getvalue())
    content[rng.randrange(len(content))] = rng.randrange(256)
    (tmp_path / "samples").write_bytes(content[: rng.choice([None, None, rng.randrange(600)])])
    with result_or_clear_error():
        inputs = with_shapes(INPUTS, dict.fromkeys(arrays, (3, 4)))
        np.testing.assert_equal(sample_files.read(tmp_path / "samples", inputs), [arrays])


@many
@given(content=file_like((STORED / "tuning.jsonl").read_text()))
def test_tuning_logs(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    with warnings.catch_warnings(action="ignore"), result_or_clear_error():
        list(tuning_log.read(tmp_path / "log"))
