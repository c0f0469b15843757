"""``python -m irmanet``."""

import sys

from irmanet.cli import main

if __name__ == "__main__":
    sys.exit(main())
