"""An HDF5 file, opened with h5py for as short a time as will do.

h5py reads through our ``File``, so it works on any store, takes no lock on the file, and shows
which bytes it has looked at. Only what refers to other files needs it to open a path.
"""

import atexit
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, TypeVar

from npystream.errors import ClosedError, Error, FormatError
from npystream.io.formats._hdf5_recorder import NotFetchedError, Recorder

T = TypeVar("T")

REFUSALS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)
"""What h5py raises for a file that it cannot make sense of."""
_MOST_LINKS = 16
_EXIT_SECONDS = 5

# h5py does one thing at a time anyway. It crashes if Python ends while a file object is open, and
# hangs if another thread is inside it then.
_lock = threading.RLock()
_exiting = False


def _await_open_file() -> None:
    global _exiting
    _exiting = True
    if _lock.acquire(timeout=_EXIT_SECONDS):
        _lock.release()


@functools.cache
def _guard_exit() -> None:
    """Call this once h5py is imported: its own handler must run later, when nothing reads."""
    atexit.register(_await_open_file)


def check_running() -> None:
    """Keep the workers out of h5py once Python is about to end."""
    if _exiting and threading.current_thread() is not threading.main_thread():
        raise ClosedError("Python is exiting; read HDF5 files before that")


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def turn() -> threading.RLock:
    """Return the lock that a thread holds while it has a file open."""
    return _lock


def library() -> Any:
    """Import h5py."""
    try:
        h5py = import_module("h5py")
    except ImportError as error:
        raise ImportError(
            'HDF5 files need h5py; install it with: pip install "npystream[hdf5]"'
        ) from error
    _guard_exit()
    return h5py


def ask(function: str, item: Any) -> int | None:
    """Call a getter of HDF5's that h5py does not wrap. Return ``None`` if that fails."""
    h5py, answer = library(), ctypes.c_uint()
    with suppress(AttributeError, OSError), h5py._objects.phil:
        call = _symbols(h5py.h5d.__file__)[function]
        if call(ctypes.c_int64(item.id), ctypes.byref(answer)) >= 0:
            return answer.value
    return None


_symbols = functools.cache(ctypes.PyDLL)


def use(source: Recorder | bytes, action: Callable[[Any], T]) -> T:
    """Return what ``action`` makes of the open file. It may be called several times."""
    while True:
        try:
            with opened(source) as handle:
                return action(handle)
        except NotFetchedError as missing:
            assert isinstance(source, Recorder)
            span = missing.args
        source.fetch(*span)


@contextmanager
def opened(source: Recorder | bytes) -> Iterator[Any]:
    """Open a file object or a path. What h5py raises in the block becomes a ``FormatError``."""
    h5py, handle, cause = library(), None, None
    with _lock:
        check_running()
        try:
            handle = _open(h5py, source)
            yield handle
        except Exception as error:
            cause = error
        finally:
            if handle is not None:
                _close(h5py, handle)
    if isinstance(source, Recorder) and source.error is not None:
        raise source.error
    if isinstance(cause, REFUSALS) and not isinstance(cause, Error):
        raise refusal(cause) from None
    if cause is not None:
        raise cause


def refusal(error: BaseException) -> FormatError:
    """Return the error for what h5py has raised."""
    said = " ".join(str(error.args[-1] if error.args else error).split())[:300]
    remedy = "wait for its writer to finish, or copy it and any files that it refers to again"
    if "open external raw data file" in said:
        remedy = (
            "HDF5 seeks that from the working directory; to have it sought beside this file, start "
            "Python with HDF5_EXTFILE_PREFIX='${ORIGIN}'"
        )
    return FormatError(f"h5py cannot read this HDF5 file: {said}; {remedy}")


def _open(h5py: Any, source: Recorder | bytes) -> Any:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    if isinstance(source, Recorder):
        try:
            access.set_fileobj_driver(h5py.h5fd.fileobj_driver, source)
            return h5py.h5f.open(b"file", h5py.h5f.ACC_RDONLY, access)
        finally:
            access.close()
    # HDF5 refuses a file that the process has open with the other choice of locking.
    with suppress(OSError):
        return h5py.h5f.open(source, h5py.h5f.ACC_RDONLY, access)
    access.set_file_locking(False, False)
    return h5py.h5f.open(source, h5py.h5f.ACC_RDONLY, access)


def _close(h5py: Any, handle: Any) -> None:
    """Close what was opened through this handle, which an exception's frames may still hold."""
    kinds = h5py.h5f.OBJ_ALL & ~h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_LOCAL
    with suppress(*REFUSALS):
        for item in h5py.h5f.get_obj_ids(handle, kinds):
            while item.valid:
                h5py.h5i.dec_ref(item)
    with suppress(*REFUSALS):
        handle.close()


def leaves_file(handle: Any, member: str) -> bool | None:
    """Say whether a path passes a link to another file; ``None`` if it leads nowhere."""
    h5py, done, followed = library(), b"", 0
    pending = encoded(member).split(b"/")
    while pending:
        if (name := pending.pop(0)) in (b"", b"."):
            continue
        is_group = not done or h5py.h5o.get_info(handle, done).type == h5py.h5o.TYPE_GROUP
        if not is_group or not handle.links.exists(path := done + b"/" + name):
            return None
        if (kind := handle.links.get_info(path).type) == h5py.h5l.TYPE_HARD:
            done = path
        elif kind != h5py.h5l.TYPE_SOFT:
            return True
        elif (followed := followed + 1) > _MOST_LINKS:
            return None
        else:
            target = handle.links.get_val(path)
            done, pending = b"" if target.startswith(b"/") else done, target.split(b"/") + pending
    return False


def encoded(member: str) -> bytes:
    """Return a member's name as HDF5 has it."""
    return member.encode(errors="surrogateescape")
