"""The C functions of a model's bundle."""

import json
from collections.abc import Collection, Sequence

from hlprims.bundles import folder
from hlprims.bundles.interface import C_TYPES, Function
from hlprims.bundles.tables import braces
from hlprims.graph.named import Named, text_of

LENDING = """

A run sets each pointer to a pointer to where that output lies in the instance, until the
next run. Its size has no bound: {name}_result has -1 for it before a run, and the size after."""


def functions(
    name: str, inputs: Sequence[Named], outputs: Sequence[Named], lent: Collection[int]
) -> list[Function]:
    model, ports = f"{name}_model", dict[str, Named]()
    for side, named in (("input", inputs), ("output", outputs)):
        ports |= {f"{side}{number}": port for number, port in enumerate(named)}
    pointers = dict.fromkeys(ports, "{} *") | {f"output{i}": "const {} **" for i in lent}
    pointers |= {f"input{i}": "const {} *" for i in range(len(inputs))}
    arrays = [
        pointers[k].format(C_TYPES.get(p.dtype, f"{p.dtype}_t")) + k for k, p in ports.items()
    ]
    # With these two escaped, a name can neither open a comment nor end it, nor be a trigraph.
    escapes = str.maketrans({"*": "\\u002a", "?": "\\u003f"})
    shapes = {
        key: ", ".join("at run time" if n is None else text_of(n) for n in p.shape or ())
        for key, p in ports.items()
    }
    listing = "".join(
        f"\n  {key}: {json.dumps(p.name).translate(escapes)}, {p.dtype} ({shapes[key]})"
        for key, p in ports.items()
    )
    given = [f"{key}_shape" for key in ports if key.startswith("input")]
    set_shapes = Function(
        "int",
        f"{name}_set_shapes",
        [f"{model} *model", *(f"const int64_t *{shape}" for shape in given)],
        f"hlp_set_shapes(model, (const int64_t *[]){braces(*given)})",
        "Give the inputs' shapes for the runs that follow. One may be NULL if its sizes are\n"
        "fixed or are those of earlier inputs. After an error, nothing runs until they are set.",
    )
    result = Function(
        f"const {name}_tensor *",
        f"{name}_result",
        [f"const {model} *model", "int index"],
        "hlp_result(model, index)",
        "Describe an output at the shapes that are set, or return NULL if none are. A size that\n"
        "depends on data is the most that a run may write, and after a run what it did write.",
    )
    return [
        Function(
            "int",
            f"{name}_create",
            ["const char *weights", f"{model} **model"],
            "hlp_create(weights, model)",
            f"Read the weights, {folder.paths(name).weights} in the bundle's folder,\n"
            "check them and pack them for this CPU. After an error the model is NULL.",
        ),
        Function(
            "int",
            f"{name}_clone",
            [f"const {model} *model", f"{model} **clone"],
            "hlp_clone(model, clone)",
            "Make an instance that shares the packed weights. Either may be destroyed first.",
        ),
        Function(
            "int",
            f"{name}_run",
            [f"{model} *model", *arrays],
            f"hlp_run_model(model, (void *[]){braces(*(f'(void *){k}' for k in ports))}, NULL)",
            "Compute the outputs. It allocates only for sizes that have no bound. Arrays are\n"
            f"dense and in C order, and an output may not overlap another.\n{listing}"
            + LENDING.format(name=name)
            * bool(lent),
        ),
        Function(
            "void", f"{name}_destroy", [f"{model} *model"], "hlp_destroy(model)", "It may be NULL."
        ),
        Function(
            f"const {name}_tensor *",
            f"{name}_input",
            ["int index"],
            f"hlp_port_at(index, 0, {len(inputs)})",
            "Describe an input or an output at its largest, or return NULL past the last.",
        ),
        Function(
            f"const {name}_tensor *",
            f"{name}_output",
            ["int index"],
            f"hlp_port_at(index, {len(inputs)}, {len(outputs)})",
        ),
        *[set_shapes] * (not all(port.is_fixed() for port in inputs)),
        *[result] * (not all(port.is_fixed() for port in ports.values())),
    ]
