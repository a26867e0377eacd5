"""Runs the command line as `python -m jaxroll`."""

import sys

from jaxroll._cli import main

if __name__ == "__main__":
    sys.exit(main())
