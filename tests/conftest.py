import os
import shutil
import tempfile

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

# The quick profile repeats the same examples; `make soak` asks for the other.
_ALWAYS = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile(
    "quick",
    max_examples=4,
    derandomize=True,
    phases=[hypothesis.Phase.generate],
    **_ALWAYS,
)
hypothesis.settings.register_profile("soak", max_examples=200, print_blob=True, **_ALWAYS)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--kernels", help="a kernel cache to keep between runs, for quick repeats")


def pytest_configure(config):
    """Give the run an empty kernel cache, which xdist's workers inherit and share."""
    if hasattr(config, "workerinput"):
        return
    os.environ.pop("HLPRIMS_MAX_ISA", None)
    os.environ.pop("HLPRIMS_TUNING_LOG", None)  # which leaves the log in that empty folder too
    folder = tempfile.mkdtemp(prefix="hlprims-tests-")
    os.environ["HLPRIMS_CACHE_DIR"] = config.getoption("--kernels") or folder
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Have the graph check itself after each pass."""
    from hlprims.graph import simplify
    from hlprims.graph.ir import Graph

    passes = simplify.passes
    simplify.passes = lambda *options: [
        f for each in passes(*options) for f in (each, Graph.verify)
    ]


@pytest.fixture
def threads():
    """Yield `set_num_threads`, and put the count back afterwards."""
    import hlprims as hp

    before = hp.get_num_threads()
    yield hp.set_num_threads
    hp.set_num_threads(before)
