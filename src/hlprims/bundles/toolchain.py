"""Links pipelines, their tables and the C runtime into a shared and a static library."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hlprims import runtime
from hlprims.runtime import cpu, linker
from hlprims.runtime.linker import run_tool

TEMPLATES = Path(__file__).parent / "templates"
_RUNTIME = Path(runtime.__file__).parent / "c"
BUILTINS = _RUNTIME / "builtins"
KERNEL_PARTS = (TEMPLATES / "dispatch.c", _RUNTIME / "scratch.c")
MODEL_PARTS = tuple(TEMPLATES / f"{part}.c" for part in ("model", "shapes", "stacks"))


class Tools(NamedTuple):
    cc: list[str]
    objcopy: str
    ar: str


def default_machine() -> str:
    """Return the architecture that the compiler in CC builds for, or else this machine's."""
    return _compilers_machine() or cpu.MACHINE


def _compilers_machine() -> str:
    return linker.ask_compiler("-dumpmachine").partition("-")[0]


def tools_for(machine: str) -> Tools:
    """Return the programs that build for an architecture, having checked that all are there."""
    usual = "cc" if machine == cpu.MACHINE else linker.tool_name("gcc", machine)
    cc = linker.given_compiler() or [usual]
    if not shutil.which(cc[0]):
        # A compiler that is missing cannot say which architecture the user meant by it.
        what = "a bundle" if linker.given_compiler() else f"a bundle for {machine}"
        raise RuntimeError(
            f"building {what} needs a C compiler, and there is no `{cc[0]}` on PATH; "
            "install it, or name another in CC"
        )
    if (own := _compilers_machine() or machine) != machine:
        raise ValueError(
            f"the targets are for {machine}, but CC, `{' '.join(cc)}`, compiles for {own}; "
            f"set CC={usual}, or choose other targets"
        )
    return Tools(cc, linker.binutil("objcopy", machine), linker.binutil("ar", machine))


def link(
    name: str,
    source: str,
    parts: Sequence[Path],
    objects: Sequence[str],
    exports: Sequence[str],
    renamed: Mapping[str, str],
    folder: Path,
    tools: Tools,
) -> tuple[bytes, bytes]:
    """Return the shared and the static library. `objects` are files in the scratch `folder`."""

    def run(*command: str | Path) -> None:
        run_tool(command, folder, f"{command[0]} could not build the bundle")

    cc, objcopy, ar = tools
    (folder / "tables.c").write_text(source)
    (folder / "exports").write_text("\n".join([*exports, *renamed.values(), ""]))
    (folder / "objects").write_text("\n".join(objects))
    flags = ["-std=gnu11", "-O2", "-fPIC", "-pthread", f"-I{_RUNTIME}", f"-I{TEMPLATES}"]
    flags += ["-ffp-contract=off"]  # Arm would fuse products that x86 rounds.
    flags += [f"-D{old}={new}" for old, new in renamed.items()]
    run(*cc, *flags, "-c", "-Dhalide_do_par_for=hlp_own_pool", _RUNTIME / "pool.c")
    common = [_RUNTIME / f"{part}.c" for part in ("cpu", "errors", "executor", "print", "rooms")]
    sources = [folder / "tables.c", TEMPLATES / "bundle.c", *parts, *common]
    run(*cc, *flags, "-r", "-nostdlib", "-o", "whole.o", *sources, "pool.o", "@objects")

    # All but the interface becomes local, so that a program can hold two bundles, and Halide too.
    run(objcopy, "--keep-global-symbols=exports", "--strip-debug", "whole.o", f"{name}_all.o")
    run(ar, "rcsD", "static.a", f"{name}_all.o")
    shared = ["-shared", "-s", f"-Wl,-soname,lib{name}.so,-z,noexecstack,-z,defs"]
    run(*cc, *shared, "-o", "shared.so", f"{name}_all.o", "-pthread", "-lm")
    return (folder / "shared.so").read_bytes(), (folder / "static.a").read_bytes()
