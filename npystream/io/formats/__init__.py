"""Parsers from a file's bytes to a ``StoredArray``. They read through a ``File`` and run no table.

Start with ``_format.py``. Other folders never import a format, only ``_registry.py``.
``_encoding.py`` makes the bytes of files that are written.
"""
