"""The C loops that read, convert, decode and shuffle. Start with ``module.c``, which is the glue.

``BUILT`` says whether ``extension`` exists. Without it, its callers do the same work in Python.
"""

try:
    import npystream.io.native._extension as extension
except ImportError:
    BUILT = False
else:
    BUILT = True

__all__ = ["BUILT", "extension"]
