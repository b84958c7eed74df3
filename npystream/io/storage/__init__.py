"""Where bytes are: listings of files, and the stores that run read tables. It knows no format.

Start with ``_table.py``, then ``_store.py``. Other folders reach a store through its listing or
through ``_stores.py``. ``_new_file.py`` writes.
"""
