"""Python imports this in the processes that tests start, since `conftest.py` puts it on their path.

Garbage collection would be a third of the time of one that imports torch or JAX.
"""

import atexit
import gc
import sys

gc.set_threshold(100_000)


@atexit.register
def _skip_the_last_collections_of_a_framework():
    if sys.modules.keys() & {"torch", "jax", "sklearn"}:
        gc.freeze()
