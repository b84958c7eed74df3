"""The ``npystream`` command."""
