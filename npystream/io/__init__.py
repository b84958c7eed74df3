"""Where the bytes are: formats, listings and the read loop."""
