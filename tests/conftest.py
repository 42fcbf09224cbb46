import os
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """Give the run an empty kernel cache, which xdist's workers inherit and share."""
    if hasattr(config, "workerinput"):
        return
    os.environ.pop("HLPRIMS_MAX_ISA", None)
    os.environ.pop("HLPRIMS_TUNING_LOG", None)  # which leaves the log in that empty folder too
    folder = os.environ["HLPRIMS_CACHE_DIR"] = tempfile.mkdtemp(prefix="hlprims-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def threads():
    """Yield `set_num_threads`, and put the count back afterwards."""
    import hlprims as hp

    before = hp.get_num_threads()
    yield hp.set_num_threads
    hp.set_num_threads(before)
