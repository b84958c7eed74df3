"""``python -m npystream``."""

from npystream.cli._main import main

if __name__ == "__main__":
    main()
