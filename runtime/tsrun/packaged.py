"""`python -m tsrun.packaged ARTIFACT ...` is the command of a package, which has its model built in."""

import os
import sys

from tsrun.cli import main

if __name__ == "__main__":
    os.environ.setdefault("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo")  # for readline in `chat`
    main(sys.argv.pop(1))
