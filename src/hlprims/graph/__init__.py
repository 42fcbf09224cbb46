"""Whole networks, with no framework in sight.

A front end builds a graph with `ops`, at sizes that may be expressions. `simplify` rewrites it,
`lowering` turns it into a program, and an `Executable` runs that in C.
"""
