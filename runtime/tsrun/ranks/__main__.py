"""A rank that `Processes` started. It gets a socket, the count of ranks and, unless MPI gives it, its number."""

import os
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection

from tsrun import console
from tsrun.ranks.processes import EXIT_SECONDS, await_hangup
from tsrun.ranks.rank import Rank


def _exit_after_hangup(link: Connection) -> None:
    """The main thread may be in a collective that will never end."""
    await_hangup([link])
    time.sleep(EXIT_SECONDS / 2)
    os._exit(1)


def main(address: str, ranks: str, given: str | None = None) -> None:
    link = Client(address)
    threading.Thread(target=_exit_after_hangup, args=(link,), daemon=True).start()
    if given is None:
        from tsrun.ranks.mpi import start

    number = start().Get_rank() if given is None else int(given)
    rank = Rank(number, number, int(ranks))
    with suppress(EOFError, ConnectionError):
        link.send((number, os.getpid()))
        while True:
            name, arguments, serial = link.recv()
            if serial:
                link.send((serial, rank.answer(name, arguments)))
            else:
                rank.call(name, arguments)
    if given is None:
        from tsrun.ranks.mpi import finish

        finish()


console.run(lambda: main(*sys.argv[1:]))
