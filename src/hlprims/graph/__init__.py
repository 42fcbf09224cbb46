"""Whole networks, with no framework in sight.

A front end builds a graph with `ops`, for one size of each input. `simplify` rewrites it, `lower`
turns it into kernel calls on one arena, and an `Executable` runs those in C.
"""
