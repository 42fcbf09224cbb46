"""All that goes into a bundle, and the writing of it."""

import importlib.metadata
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hlprims.bundles import folder as folders
from hlprims.bundles import interface, manifest, tables, toolchain
from hlprims.bundles.interface import Function
from hlprims.generators.importing import halide_version
from hlprims.generators.workers import Workers
from hlprims.runtime import cpu
from hlprims.runtime.files import scratch_folder


@dataclass(frozen=True)
class Contents:
    name: str
    targets: Sequence[str]
    symbols: tables.Symbols
    include: str
    """The header that declares what `source` defines."""
    source: str
    parts: Sequence[Path]
    """The C that works from those tables."""
    functions: Sequence[Function]
    loader: Sequence[str]
    """The functions that only Python calls."""
    header: str
    """The template for the part of the header that is this kind's own."""
    manifest: Mapping[str, Any]
    weights: bytes = b""

    @property
    def machine(self) -> str:
        return cpu.machine_of(self.targets[0])

    def write(self, folder: Path) -> Iterator[None]:
        """Yield after each compile, and at the end. All checks come first."""
        paths = folders.paths(self.name)
        folders.check(folder, self.name, paths.of_kind(bool(self.weights)))
        halide_version()
        tools = toolchain.tools_for(self.machine)
        with scratch_folder() as scratch:
            objects = [f"{symbol}.o" for symbol in self.symbols.values()]
            with Workers() as workers:
                codes = workers.map(workers.emit, self.symbols, self.symbols.values())
                for path, code in zip(objects, codes, strict=True):
                    (scratch / path).write_bytes(code)
                    yield
            shared, static = self._linked(objects, scratch, tools)
        files = {
            paths.manifest: manifest.write(
                self.name, self.targets, paths.shared, shared, self.manifest
            ),
            paths.header: self._filled("header.h").encode(),
            paths.cmake: (
                self._filled("config.cmake") + self._filled("weights.cmake") * bool(self.weights)
            ).encode(),
            paths.cmake_version: self._filled("version.cmake").encode(),
            paths.pkg_config: self._filled("package.pc").encode(),
            paths.static: static,
            paths.shared: shared,
        }
        files |= {paths.weights: self.weights} if self.weights else {}
        folders.publish(folder, self.name, files)
        yield

    def _linked(
        self, objects: Sequence[str], scratch: Path, tools: toolchain.Tools
    ) -> tuple[bytes, bytes]:
        functions = [*interface.common_functions(self.name), *self.functions]
        source = f'#include "{self.include}"\n\n{tables.preamble(self.targets, self.symbols)}'
        source += self.source + "".join(function.definition() for function in functions)
        loader = {f"hlp_{name}": f"{self.name}_{name}" for name in self.loader}
        exports = [function.name for function in functions]
        return toolchain.link(
            self.name, source, self.parts, objects, exports, loader, scratch, tools
        )

    def _filled(self, template: str) -> str:
        words = {
            "name": self.name,
            "NAME": self.name.upper(),
            "targets": ", ".join(self.targets),
            "machine": self.machine,
            "version": importlib.metadata.version("hlprims"),
            "weights": folders.paths(self.name).weights,
            "functions": "\n".join(function.declaration() for function in self.functions).strip(),
        }
        text = (toolchain.TEMPLATES / template).read_text()
        return re.sub(
            r"@(\w+)@", lambda found: words.get(found[1]) or self._filled(self.header), text
        )
