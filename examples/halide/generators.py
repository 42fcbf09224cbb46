"""CMake wants a script of the project's own to run as its generator."""

import sys

from hlprims.generators.__main__ import main

sys.exit(main())
