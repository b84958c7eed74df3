"""Threads, budgets, loads and writes. Start with ``_scheduler.py``, then ``_engine.py``."""
