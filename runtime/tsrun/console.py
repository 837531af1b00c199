"""What the two command lines share."""

import sys
from collections.abc import Callable

from tsrun.errors import Error


def run(command: Callable[[], object]) -> None:
    """Runs a command. A failure that the user can act on is one message on standard error."""
    try:
        command()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
