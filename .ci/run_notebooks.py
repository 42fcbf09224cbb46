"""Run the notebooks, each within three minutes. With --save, store their outputs in them."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

LIMIT_SECONDS = 180
NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


def run(path: Path, save: bool) -> None:
    def too_slow(*_: object) -> None:
        sys.exit(f"{path.name} took more than {LIMIT_SECONDS} s")

    notebook, start = nbformat.read(path, as_version=4), time.monotonic()
    signal.signal(signal.SIGALRM, too_slow)
    signal.alarm(LIMIT_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"HLPRIMS_TUNING_LOG": str(Path(folder, "tuning.jsonl"))}
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder, env=env)
    signal.alarm(0)
    print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)
    if save:
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        run(path, arguments.save)
