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
    given = dict(pairs)
    others = r"target|stage|threads|autoscheduler.*"
    ours = {k: v for k, v in given.items() if not re.fullmatch(others, k)}
    try:
        # Halide would bury a mistake in a traceback.
        standard.thread_count(given.get("threads", ""))
        for name in given.get("target", "host").split(",") if "-g" in flags else ():
            target = standard.nearest_target(hl.Target(name))
            standard.described(flags["-g"], ours, target).job(target=target)
        hl.main()
    except (hl.HalideError, RuntimeError, TypeError, ValueError) as error:
        print("hlprims:", str(error).strip(), file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
