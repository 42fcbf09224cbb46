"""Values and records as text, in Python's notation. Reading one runs no code."""

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from hlprims.problems.checks import one_of

_NAMES = {"true": True, "false": False, "inf": math.inf, "nan": math.nan, "_": ""}
"""Any other name is a string, which then needs no quotes in a shell."""


def read(text: str, kinds: Mapping[str, Callable[..., Any]]) -> Any:
    """`kinds` has the classes that the text may name."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name(name), given, named):
                kind = kinds[one_of("the class", name, kinds)]
                return kind(*map(value, given), **{str(k.arg): value(k.value) for k in named})
            case ast.Tuple(items):
                return tuple(map(value, items))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.Name(name):
                return _NAMES.get(name, name)
            case ast.Constant(constant):
                return constant
        raise SyntaxError

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except TypeError as error:
        raise ValueError(f"in {text!r}: {str(error).replace('.__init__()', '')}") from None
    except (MemoryError, RecursionError, SyntaxError):
        raise ValueError(f"{text!r} is no number, name, tuple or record") from None


def written(value: Any) -> str:
    """Return one word that `read` takes. A record leaves out its defaults."""
    if is_dataclass(value):
        own = ((f, getattr(value, f.name)) for f in fields(value))
        parts = (f"{f.name}={written(v)}" for f, v in own if f.default is MISSING or f.default != v)
        return f"{type(value).__name__}({','.join(parts)})"
    if isinstance(value, tuple):
        return f"({','.join(map(written, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str) and value not in _NAMES and (value or "_").isidentifier():
        return value or "_"
    return repr(value)
