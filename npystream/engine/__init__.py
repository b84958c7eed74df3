"""When the bytes move: sources, planning, scheduling and readers."""
