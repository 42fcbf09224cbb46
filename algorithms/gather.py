"""A released import path: users' schedules take `phase` from here."""

from hlprims.algorithms.window import phase

__all__ = ["phase"]
