"""How many files may be kept open."""

import resource

_MOST = 1024


def spare_descriptors() -> int:
    """Return the descriptors that one use may take: a small share of the process's limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if limit == resource.RLIM_INFINITY else min(limit // 8, _MOST)
