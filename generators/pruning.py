"""Leaves out the recorded directives that do nothing, and groups the rest by stage.

A nest serves every problem, so for any one of them it splits by 1, and reorders what is in order.
"""

import re
from collections.abc import Collection, Sequence

from hlprims.generators.recording import PLACING, Directive, Loop, Term, Value, leaves

_ONE = Term("1")
_KINDS = ("serial", "parallel", "vectorize", "unroll")
_MADE = {"split": (1, 2), "fuse": (2,), "rename": (1,)}
"""The places of the arguments that name new loops."""


def tidied(directives: Sequence[Directive]) -> list[Directive]:
    """Return directives that make the same loops. Those given are changed on the way."""
    # Stages that share loops must keep the same ones, under the same names.
    shared = {leaf for d in directives if d.method == "compute_with" for leaf in d.leaves()}
    sites = [d.leaves() for d in directives if d.method in PLACING]
    idle = set(_overruled(directives))
    for owner, receiver in {(d.owner, d.receiver): None for d in directives if d.stage >= 0}:
        own = [d for d in directives if d.receiver == receiver and d.stage >= 0]
        stage: list[Directive] = []
        for directive in (d for d in directives if d.owner == owner):
            if directive.made and (directive in own or directive.method == "clone_in"):
                stage = []  # A copy of the schedule may name any loop that there is so far.
            elif directive in own:
                stage.append(directive)
        idle.update(stage)
        if owner not in shared:
            levels = {leaf for site in sites if owner in site[1:] for leaf in site}
            for directive in list(stage):
                _drop_unit_loop(directive, stage, levels)
        stage = _with_needed_reorders(stage)
        for directive in list(stage):
            if directive.method == "rename" and owner not in shared:
                _fold_rename(directive, stage)
        idle.difference_update(_with_last_kinds(stage))
    return _grouped([d for d in directives if d not in idle])


def _overruled(directives: Sequence[Directive]) -> list[Directive]:
    """Return those on whole Funcs that ask for what is so already, or that a later one undoes."""
    idle = []
    placed: dict[Value, Directive] = {}
    for directive in directives:
        owner, method = directive.owner, directive.method
        if method == "clone_in":
            placed.pop(owner, None)
        elif method in ("compute_at", "compute_root"):
            idle += [placed[owner]] if owner in placed else []
            placed[owner] = directive
        is_unit = method.startswith("align_") and directive.arguments[1:] == [_ONE]
        if is_unit or (method == "reorder_storage" and directive.before == directive.after != []):
            idle.append(directive)
    return idle


def _drop_unit_loop(split: Directive, stage: list[Directive], levels: Collection[Value]) -> None:
    """Take out a split by 1, if its inner loop is only ever moved, unrolled or vectorised."""
    if split not in stage:
        return
    match split.method, split.arguments:
        case "split", [Loop() as old, Loop() as outer, Loop() as unit, factor, *_]:
            pass
        case "vectorize" | "unroll", [Loop() as old, factor, *_]:
            outer, unit = old, split.after[split.after.index(old) - 1]
        case _:
            return
    if factor != _ONE or unit in levels:
        return
    later, changed = stage[stage.index(split) + 1 :], {}
    for directive in later:
        if directive.method == "reorder":
            if (order := _reorder_without(unit, directive)) is None:
                return
            changed[directive] = order
        elif unit in directive.leaves():
            is_kind = directive.method in _KINDS and directive.arguments == [unit]
            if not (is_kind or directive.method == "partition"):
                return
            changed[directive] = []
    split.method, split.arguments = "rename", [old, outer]
    for directive in later:
        directive.arguments = changed.get(directive, directive.arguments)
        directive.before.remove(unit)
        directive.after.remove(unit)
    stage[:] = [d for d in stage if changed.get(d) != [] and (d is not split or old != outer)]


def _reorder_without(unit: Loop, reorder: Directive) -> list[Value] | None:
    """Return the arguments that give the same order without a loop, if they can be written."""
    before, after = ([v for v in order if v != unit] for order in (reorder.before, reorder.after))
    given = [loop for loop in reorder.arguments if loop != unit]
    moved = [place for place, loop in enumerate(after) if loop != before[place]]
    if all(after[place] in given for place in moved):
        return given
    # A reorder deals its loops out over the places that they had, so one fewer shifts the others.
    wider = [loop for place, loop in enumerate(after) if loop in given or place in moved]
    return None if any(re.fullmatch(r"[vr]\d+", loop.name) for loop in wider) else [*wider]


def _with_needed_reorders(stage: Sequence[Directive]) -> list[Directive]:
    """Leave out a reorder of loops that the next one moves again, or that are in order."""
    kept: list[Directive] = []
    for directive in stage:
        last = next((d for d in reversed(kept) if set(d.before) != set(d.after) or _moves(d)), None)
        is_wider = last and set(last.arguments) <= set(directive.arguments)
        if last and is_wider and _moves(last) and _moves(directive):
            kept.remove(last)
            directive.before = last.before
        if not _moves(directive) or directive.before != directive.after:
            kept.append(directive)
    return kept


def _moves(directive: Directive) -> bool:
    return directive.method == "reorder"


def _fold_rename(rename: Directive, stage: list[Directive]) -> None:
    """Give a loop its later name where it is made."""
    old, new = rename.arguments
    between: list[Directive] = []
    for directive in reversed(stage[: stage.index(rename)]):
        arguments, places = directive.arguments, _MADE.get(directive.method, ())
        made = {arguments[place]: place for place in places if place < len(arguments)}
        if old in made and new not in made:
            arguments[made[old]] = new
            for other in between:
                other.arguments = [new if value == old else value for value in other.arguments]
            stage.remove(rename)
            return
        nested = [leaf for value in arguments if value != old for leaf in leaves(value)]
        if new in nested or old in nested or directive.method == "tile":
            return
        between.append(directive)


def _with_last_kinds(stage: Sequence[Directive]) -> list[Directive]:
    """Leave out a `parallel` or its like that a later one undoes, and a `serial` of what is."""
    kept: list[Directive] = []
    for directive in stage:
        if directive.method in _KINDS and len(directive.arguments) == 1:
            (loop,) = directive.arguments
            earlier = [d for d in kept if loop in d.arguments and d.method != "reorder"]
            if earlier and earlier[-1].method in _KINDS and earlier[-1].arguments == [loop]:
                kept.remove(earlier[-1])
            if directive.method == "serial" and loop not in _not_serial(kept):
                continue
        kept.append(directive)
    return kept


def _not_serial(stage: Sequence[Directive]) -> set[Value]:
    """Return the loops that may have a kind, which they pass on to those made from them."""
    found: set[Value] = set()
    for directive in stage:
        given, method = set(directive.leaves()), directive.method
        loops = {leaf for leaf in given if isinstance(leaf, Loop)}
        if method in _KINDS or (method in (*_MADE, "tile") and loops & found):
            found |= loops
    return found


def _grouped(directives: Sequence[Directive]) -> list[Directive]:
    """Finish one Func before the next, and one stage before the next, as far as that is free."""
    needs: dict[Directive, set[Directive]] = {}
    for place, late in enumerate(directives):
        named = late.leaves()
        needs[late] = {
            early
            for early in directives[:place]
            if early.made in named
            or (early.receiver, _rank(early)) == (late.receiver, _rank(late))
            or (early.owner == late.owner and (early.made or late.made))
        }
    done: list[Directive] = []
    while needs:
        ready = [directive for directive, waits in needs.items() if waits.isdisjoint(needs)]
        ready = [d for d in ready if done and d.owner == done[-1].owner] or ready
        done.append(min((d for d in ready if d.owner == ready[0].owner), key=_rank))
        del needs[done[-1]]
    return done


def _rank(directive: Directive) -> int:
    """Where a Func is computed comes first, then how it is stored, and then each stage's loops."""
    is_place = directive.stage < 0 and directive.method.startswith(("compute", "store", "hoist"))
    return directive.stage - is_place
