"""Comparisons of npystream with its peers. Run ``python -m bench --help``."""
