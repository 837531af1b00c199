"""What the two command lines share."""

import sys

import typer

from tsrun.errors import Error


def new_app(summary: str) -> typer.Typer:
    return typer.Typer(help=summary, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def run(app: typer.Typer) -> None:
    """Runs a command. A failure that the user can act on is one message on standard error."""
    try:
        app()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
