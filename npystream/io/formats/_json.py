"""JSON from files that may be hostile."""

import json
import reprlib
from itertools import accumulate
from typing import Any

_MOST_DEPTH = 128
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def parse_object(text: bytes) -> dict[str, Any]:
    """Return a JSON object. A ``ValueError`` says what ``text`` is instead."""
    # json recurses in C, and crashes the process if the program has raised the recursion limit.
    if _depth(text) > _MOST_DEPTH:
        raise ValueError(f"nested more than {_MOST_DEPTH} deep")
    try:
        entries = json.loads(text.decode())
    except ValueError as error:
        raise ValueError(f"not JSON ({str(error)[:100]})") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{reprlib.repr(entries)}, expected a JSON object")
    return entries


def _depth(text: bytes) -> int:
    marks = text.replace(rb"\\", b"").replace(rb"\"", b"").translate(None, _NO_STRUCTURE)
    brackets = b"".join(marks.split(b'"')[::2])
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
