"""Where the bytes are, and how they are read and written. Start with ``formats/_format.py``.

A format says where an array's bytes are, a store runs read tables, and ``reading`` joins the two.
"""
