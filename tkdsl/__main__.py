"""`python -m tkdsl`."""

import sys

from tkdsl.cli import main

if __name__ == "__main__":
    sys.exit(main())
