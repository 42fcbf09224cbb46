"""All that a primitive of your own needs. examples/pixel_shuffle.py is a whole one."""

from hlprims.algorithms.base import Inputs, Stages
from hlprims.engine.memory import layout_of
from hlprims.engine.registry import Option, Primitive, register
from hlprims.engine.requests import Request, primitive
from hlprims.problems.notation import parse_entries
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import Knobs

__all__ = [
    "Definition",
    "Inputs",
    "Knobs",
    "Option",
    "Primitive",
    "Problem",
    "Request",
    "Stages",
    "Tensor",
    "layout_of",
    "parse_entries",
    "primitive",
    "register",
]
