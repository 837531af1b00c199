"""The `tscompile` command."""

import logging
import signal
import sys

from typer import Typer

from tscompile.commands.build import build
from tscompile.commands.draft import draft
from tscompile.commands.inspect import inspect
from tscompile.commands.package import package
from tscompile.commands.profile import profile
from tscompile.commands.targets import targets
from tscompile.commands.tune import tune
from tscompile.commands.verify import verify
from tsrun import console

app = Typer(
    help="Compile a language model ahead of time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # help texts have square brackets
)
app.command()(build)
app.command()(draft)
app.command()(targets)
app.command()(inspect)
app.command()(verify)
app.command()(tune)
app.command()(package)
app.command()(profile)


def main() -> None:
    log = logging.getLogger("tscompile")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that a half-written file is removed
    console.run(app)
