"""Faults, cancellation and memory pressure, each ending in a check that nothing is left."""
