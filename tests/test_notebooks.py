"""The notebooks, which CI runs, show only what users may rely on."""

import ast
import importlib
import json
from pathlib import Path
from types import ModuleType

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
PUBLIC = ("", ".post", ".schedules", ".explore", ".extend", ".onnx", ".torch")


def private_names(code):
    """Yield what the code takes from hlprims that is in no public module's `__all__`."""
    nodes, modules = list(ast.walk(ast.parse(code))), {}

    def is_public(module, name):
        if module.removeprefix("hlprims") not in PUBLIC:
            return False
        is_module = f"{module}.{name}".removeprefix("hlprims") in PUBLIC
        return is_module or name in importlib.import_module(module).__all__

    def module_of(node):
        if isinstance(node, ast.Attribute) and (parent := module_of(node.value)):
            found = getattr(importlib.import_module(parent), node.attr, None)
            return found.__name__ if isinstance(found, ModuleType) else None
        return modules.get(getattr(node, "id", None))

    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        parent = getattr(node, "module", None)
        for alias in node.names:
            path = f"{parent}.{alias.name}" if parent else alias.name
            if path.partition(".")[0] != "hlprims":
                continue
            if path.removeprefix("hlprims") in PUBLIC:
                is_bare = not (parent or alias.asname)
                name = "hlprims" if is_bare else alias.asname or alias.name
                modules[name] = "hlprims" if is_bare else path
                importlib.import_module(path)
            elif not is_public(*path.rpartition(".")[::2]):
                yield path
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        module = module_of(node.value)
        if node.attr.startswith("_") or (module and not is_public(module, node.attr)):
            yield ast.unparse(node)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_uses_public_names_only(path):
    cells = json.loads(path.read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert list(private_names(code)) == []


@pytest.mark.parametrize(
    "code",
    [
        "from hlprims.runtime import cpu",
        "from hlprims.explore import tasks",
        "import hlprims.engine.plans",
        "import hlprims as hp; hp.schedules.knobs",
        "plan._job",
    ],
)
def test_a_private_name_is_found(code):
    assert list(private_names(code))
