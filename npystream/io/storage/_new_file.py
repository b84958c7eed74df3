"""A file that appears at its path whole, synced and by rename, or not at all.

Until then it is a hidden file in the same folder, which no search finds. One thread uses it at a
time, and all its methods block.
"""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from npystream._typing import Bytes
from npystream.io.storage._search import URL, absolute, encode_path, unexpanded, working_directory

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_LONGEST_STEM = 128
_FLUSH_EVERY = 64 << 10
_MAKE_ROOM = "free some space, or save to another disk"
_PERMISSIONS = "check the permissions of the file and of its folder"
_NO_URL = "this looks like a URL; save to a local path, or upload the bytes of npystream.encode"
_REMEDIES = {
    errno.ENOENT: "make its folder first",
    errno.ENOTDIR: "a part of the path that should be a folder is a file",
    errno.ENAMETOOLONG: "give a shorter name",
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.EACCES: _PERMISSIONS,
    errno.EPERM: _PERMISSIONS,
    errno.EROFS: "save to another disk",
    errno.EISDIR: "give the path of a file",
    errno.ESPIPE: "this is a pipe, socket or device; open it as an async file, and pass that",
    errno.EFBIG: "save to another file system, or raise the limit with ulimit -f",
    errno.EIO: "the storage failed to take the file; check the disk or mount",
    errno.EMFILE: "raise the limit with ulimit -n",
}


class NewFile:
    """Making one notes the working directory, and touches no file. The first write creates it.

    Raises:
        TypeError, ValueError: ``path`` is not a path. The message calls it ``name``.
    """

    def __init__(self, path: object, name: str) -> None:
        self.path = os.fsdecode(encode_path(path, name))
        cwd = "" if os.path.isabs(self.path) else working_directory()
        self._target = os.fsencode(absolute(self.path, cwd))
        self._hidden: bytes | None = None
        self._descriptor = -1
        self.size = self._flushed = 0

    @property
    def folder(self) -> bytes:
        """Where it is."""
        return os.path.dirname(self._target)

    def write(self, parts: Sequence[bytes | Bytes], offset: int | None = None) -> None:
        """Write consecutive bytes at ``offset``, or else at the end."""
        at = self.size if offset is None else offset
        appends = at == self.size
        with self._naming():
            if self._hidden is None:
                self._create()
            views = [memoryview(part) for part in parts if len(part)]  # type: ignore[arg-type]
            while views:
                at += (count := os.pwritev(self._descriptor, views, at))
                while views and count >= len(views[0]):
                    count -= len(views.pop(0))
                views[:1] = [view[count:] for view in views[:1]]
        self.size = max(self.size, at)
        if not appends:
            self._flushed = self.size
        elif self.size - self._flushed >= _FLUSH_EVERY:
            self.begin_flush()

    def begin_flush(self) -> None:
        """Have the disk start on what was appended, so that syncing waits less. It stays cached."""
        if sys.platform == "linux" and (length := self.size - self._flushed):
            with suppress(OSError):  # it is only advice
                os.posix_fadvise(self._descriptor, self._flushed, length, os.POSIX_FADV_DONTNEED)
        self._flushed = self.size

    def sync(self) -> None:
        """Wait for the disk to have the bytes, and close the file. Nothing more can be written."""
        if self._descriptor >= 0:
            with self._naming():
                os.fsync(self._descriptor)
                descriptor, self._descriptor = self._descriptor, -1
                os.close(descriptor)

    def rename(self) -> None:
        """Put the synced file at its path."""
        assert self._hidden is not None
        with self._naming():
            os.replace(self._hidden, self._target)
        self._hidden = None

    def discard(self) -> None:
        """Remove whatever is not at its path yet. This raises nothing."""
        descriptor, hidden, self._descriptor, self._hidden = (
            self._descriptor,
            self._hidden,
            -1,
            None,
        )
        if hidden is not None:
            with suppress(OSError):
                os.unlink(hidden)
        if descriptor >= 0:
            with suppress(OSError):
                os.close(descriptor)

    def error(self, cause: OSError, outcome: str = "what was there before is intact") -> OSError:
        """Return the system's error with this path, and a remedy."""
        code = cause.errno or errno.EIO
        remedy = _REMEDIES.get(code)
        if code == errno.ENOENT:
            remedy = _NO_URL if URL.match(self.path) else unexpanded(self.path) or remedy
        advice = f"{remedy}; {outcome}" if remedy else outcome
        return OSError(code, f"{os.strerror(code)} ({advice})", self.path)

    def _create(self) -> None:
        mode = None
        with suppress(FileNotFoundError):
            if stat.S_ISLNK(mode := os.lstat(self._target).st_mode):
                self._target, mode = os.path.realpath(self._target), None
                mode = os.stat(self._target).st_mode
        folder, name = os.path.split(self._target)
        if not name or (mode is not None and not stat.S_ISREG(mode)):
            raise OSError(errno.ESPIPE if mode and not stat.S_ISDIR(mode) else errno.EISDIR, "")
        if mode is not None and not os.access(self._target, os.W_OK):
            raise OSError(errno.EACCES, "")
        unique = secrets.token_hex(6).encode()
        hidden = os.path.join(folder, b".%s.%s.tmp" % (name[:_LONGEST_STEM], unique))
        self._descriptor = os.open(hidden, _CREATE, 0o666 if mode is None else mode & 0o777)
        self._hidden = hidden
        if mode is not None:
            with suppress(PermissionError):  # some file systems have no modes
                os.fchmod(self._descriptor, mode & 0o777)

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise self.error(cause) from None


def commit(files: Sequence[NewFile], wanted: Callable[[NewFile], bool]) -> dict[NewFile, OSError]:
    """Put files at their paths, and return the errors of those that fail.

    Done together, they wait for the disk together, and each folder is synced once. A file that
    is no longer ``wanted`` is left where it is, since its path may have a newer one by then.
    """
    errors: dict[NewFile, OSError] = {}
    for stage in (NewFile.begin_flush, NewFile.sync, NewFile.rename):
        for file in files:
            try:
                if file not in errors and wanted(file):
                    stage(file)
            except OSError as error:
                errors[file] = error
    renamed = [file for file in files if file not in errors and wanted(file)]
    for folder in {file.folder for file in renamed}:
        try:
            _sync_folder(folder)
        except OSError as cause:
            outcome = "the new file is in place, but a power cut may bring the old one back"
            errors |= {f: f.error(cause, outcome) for f in renamed if f.folder == folder}
    return errors


def _sync_folder(folder: bytes) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    except PermissionError:  # one that may only be written to
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that the file system syncs no folders
            raise
    finally:
        with suppress(OSError):
            os.close(descriptor)
