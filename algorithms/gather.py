"""The one re-export that keeps a released import path: schedules import `phase` from here."""

from hlprims.algorithms.window import phase

__all__ = ["phase"]
