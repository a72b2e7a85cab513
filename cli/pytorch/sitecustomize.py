"""Python imports this as it starts, because `cuflow record --pytorch` put this folder first on PYTHONPATH.

Every Python of the job reads it, however old, so it keeps to syntax that they all have.
"""

import os
import sys

# Held, since old Pythons empty a module that nothing refers to.
_ours = sys.modules.pop(__name__)
try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        __import__("_cuflow_pytorch").watch_imports()
finally:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]

# The one that Python would have imported. If there is none, `site` expects that very error and passes over it.
__import__(__name__)
