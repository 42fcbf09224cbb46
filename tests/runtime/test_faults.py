"""Kills, full disks, failed allocations and long runs. Races and forks are in test_runtime."""

import signal

import pytest
from support import python

pytestmark = pytest.mark.slow

CALL = """
x = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
assert hp.reorder(x, "channels_last").tolist() == x.tolist()
"""


@pytest.mark.parametrize("victim", ["subprocess.Popen", "os.replace"])
def test_a_kill_while_linking_or_storing_leaves_a_usable_cache(tmp_path, victim):
    kill = f"import os, subprocess\n{victim} = lambda *_, **__: os.kill(os.getpid(), 9)\n"
    done = python(kill + CALL, check=False, HLPRIMS_CACHE_DIR=tmp_path, TMPDIR=tmp_path)
    assert done.returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("kernels/*.so"))
    python(CALL, HLPRIMS_CACHE_DIR=tmp_path)
    assert len(list(tmp_path.glob("kernels/*.so"))) == 1


@pytest.mark.parametrize(("call", "error"), [("replace", "ENOSPC"), ("open", "EROFS")])
def test_a_full_or_read_only_cache_is_a_warning(tmp_path, call, error):
    fail = f"""
import errno, os
real = os.{call}
def fail(path, *args, **kwargs):
    if str(path).endswith(".part"):
        raise OSError(errno.{error}, os.strerror(errno.{error}))
    return real(path, *args, **kwargs)
os.{call} = fail
"""
    assert "not being cached" in python(fail + CALL, HLPRIMS_CACHE_DIR=tmp_path).stderr
    assert not list((tmp_path / "kernels").iterdir())


def test_no_room_for_temporary_files_is_an_error(tmp_path):
    gone = f"import tempfile\ntempfile.tempdir = {str(tmp_path / 'gone')!r}\n"
    done = python(gone + CALL, check=False, HLPRIMS_CACHE_DIR=tmp_path)
    assert "in link" in done.stderr, "Halide itself must need no disk"
    assert done.stderr.splitlines()[-1].startswith("FileNotFoundError")


def test_scratch_that_cannot_be_had_is_a_memory_error():
    done = python("""
    import resource
    x, w = np.ones((1, 4096, 1), "f"), np.ones((8192, 4096, 1), "f")
    layer, out = hp.plan(hp.conv, x, w), np.empty((1, 8192, 1), "f")  # it packs w at each call
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + w.nbytes // 4, before[1]))
    try:
        layer(x, w, out=out)
    except MemoryError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, before)
    assert (layer(x, w, out=out) == 4096).all()
    """)
    assert "out of memory" in done.stdout


GROWTH = """
import gc, os
def held():
    gc.collect()
    pages = int(open("/proc/self/statm").read().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))
def growth(work):
    before = held()
    work()
    print(*(after - start for after, start in zip(held(), before)))
def maps(batch, size):
    return np.ones((batch, size, size, 32), "f").transpose(0, 3, 1, 2)
"""


def test_a_million_calls_and_a_thousand_plans_leak_nothing():
    code = """
x, w = maps(1, 1), np.ones((64, 32, 1, 1), "f")
def work(plans):
    for _ in range(plans):
        layer = hp.plan(hp.conv, x, hp.constant(w))
        for _ in range(1000):
            layer(x)
work(20)
growth(lambda: work(1000))
"""
    memory, files = map(int, python(GROWTH + code).stdout.split())
    # One pointer a call, or the weights of each plan, would be 8 MB.
    assert memory < 2 << 20 and files == 0


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_scratch_does_not_grow_with_the_batch_or_the_image(algorithm):
    code = f"""
w = np.ones((32, 32, 3, 3), "f")
options = dict(padding=1, algorithm="{algorithm}", dynamic=True)
small = maps(8, 48)
forward = hp.plan(hp.conv, small, hp.constant(w), **options)
gradient = hp.plan(hp.conv_backward_weights, small, small, w.shape, **options)
gradient(small, forward(small))
for x in (maps(160, 48), maps(1, 600)):
    y = x.copy("K")
    growth(lambda: gradient(x, forward(x, out=y)))
"""
    for line in python(GROWTH + code, HLPRIMS_NUM_THREADS=2).stdout.splitlines():
        assert int(line.split()[0]) < 4 << 20  # each tensor has 46 MB
