"""Halide's own command line for generators: `python -m hlprims.generators -g conv -o DIR ...`."""

import itertools
import re
import sys

import halide as hl

from hlprims.generators import standard


def main() -> int:
    words = sys.argv[1:]
    flags = {flag: value for flag, value in itertools.pairwise(words) if flag.startswith("-")}
    pairs = (word.split("=", 1) for word in words if "=" in word and word not in flags.values())
    ours = {k: v for k, v in pairs if not re.fullmatch(r"target|stage|autoscheduler.*", k)}
    try:
        if "-g" in flags:
            standard.described(flags["-g"], ours)  # Halide would bury a mistake in a traceback
        hl.main()
    except (hl.HalideError, RuntimeError, TypeError, ValueError) as error:
        print("hlprims:", str(error).strip(), file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
