"""The first import of Halide, which must not be cut short."""

import importlib.metadata
import signal
import sys
import threading


def halide_version() -> str:
    try:
        return importlib.metadata.version("halide")
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(
            "compiling a kernel needs Halide 21, which is not installed. It has no wheel for Linux "
            "on Arm: for such a machine, build a bundle on x86-64 and use hp.load"
        ) from None


def import_halide() -> None:
    """Hold Ctrl-C back until the import is done. A half-imported Halide can never be used."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if "halide" in sys.modules or not (is_main and callable(handler)):
        return
    held = []
    signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        importlib.import_module("halide")
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)
