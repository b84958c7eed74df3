"""What may help against each limit. Every remedy has a condition, so that it fits the run."""

from dataclasses import dataclass

_SMALL_READ = 2**18
"""Below this many bytes, opening a file or finding a chunk costs much beside reading it."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """The facts of a benchmark that decide which remedies apply.

    Attributes:
        few_threads: Whether ``--threads`` left cores unused.
        uncached: Whether the page cache was avoided on purpose.
        headers_differ: Whether the files have headers, and those give several shapes.
        costly_headers: Whether the files are HDF5 or Zarr, which are slow to open.
        codecs: Those of arrays in HDF5 and Zarr chunks; ``None`` if there are no such chunks.
    """

    files: int = 1
    batches: int = 1
    sample_bytes: float = 0
    headers_differ: bool = False
    costly_headers: bool = False
    rows: bool = False
    native: bool = True
    few_threads: bool = False
    uncached: bool = False
    tuned: bool = False
    cast: bool = False
    padded: bool = False
    deflated: bool = False
    fortran: bool = False
    swapped: bool = False
    codecs: frozenset[str] | None = None


def advise(limit: str, run: Run) -> str:
    """Return the remedies for a ceiling, for a stage, or for ``"waiting"`` on reads."""
    small, chunked = run.sample_bytes < _SMALL_READ, run.codecs is not None
    cores = {"more --threads" if run.few_threads else "more cores": True}
    larger = {"fewer and larger files": small and run.files > 1 and not run.rows}
    batches = {"a larger --batch-size": run.batches > 1}
    fewer_bytes = {
        "--ragged keep, which does not pad": run.padded,
        "a narrower type for --cast" if run.cast else "storing a narrower type": True,
        "reading only a part of each sample (region= in Python)": not small,
    }
    remedies = {
        "link": fewer_bytes | {"--cast to a narrower type": not run.cast},
        "memory": cores | fewer_bytes,
        "storage": {"faster storage": True, "memory enough to cache the files": not run.uncached},
        "waiting": {"more --threads, for more reads in flight": True, "--tune": not run.tuned},
        "schedule": batches | larger,
        "read": {"installing a build with the C read loop": not run.native}
        | cores
        | ({"fewer and larger chunks": True} if chunked else larger),
        "parse": {
            "fewer and larger files": run.files > 1 and (small or run.costly_headers),
            "files of one shape, whose header is parsed once": run.headers_differ
            and not run.costly_headers,
        },
        "finish": {
            "storing the arrays uncompressed, with np.savez": run.deflated,
            "storing them in C order": run.fortran,
            "storing them in native byte order": run.swapped,
            "storing them in the type of --cast": run.cast,
            "--ragged keep, which does not pad": run.padded,
            "a faster codec such as LZ4": bool((run.codecs or set()) & {"deflate", "zlib", "gzip"}),
            "chunks that match the samples": chunked,
        }
        | cores,
    }[limit]
    return "; or ".join(remedy for remedy, fits in remedies.items() if fits) or next(iter(cores))
