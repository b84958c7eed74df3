"""What a type is and where it can go. Start with ``_resolve.py``, then ``_cast.py``."""
