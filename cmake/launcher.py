#!python
"""Runs the wheel's program that has this file's name."""

import importlib.util
import os
import signal
import sys

package = importlib.util.find_spec("halfstep")
assert package is not None
assert package.origin is not None
program = os.path.join(os.path.dirname(package.origin), "native/bin", os.path.basename(sys.argv[0]))
# A script is to run under the Python that has this package.
os.environ.setdefault("HALFSTEP_PYTHON", sys.executable)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execv(program, [program, *sys.argv[1:]])
