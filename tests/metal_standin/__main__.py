"""python -m tests.metal_standin (script.py | -m module) [args]: run a program with the stand-in in place."""

import runpy
import sys
from pathlib import Path

from . import installed

arguments = sys.argv[1:]
if arguments in ([], ["-m"], ["-h"], ["--help"]):
    sys.exit(__doc__)
with installed():
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")
