"""``python -m sdk`` is the ``sightpack`` command."""

import sys

from sdk.cli import main

if __name__ == "__main__":
    sys.exit(main())
