"""`tscompile targets`."""

import json

from tscompile.commands.options import AsJson
from tscompile.targets import every, host


def targets(as_json: AsJson = False) -> None:
    """List the chips that a model can be compiled for."""
    here = host()
    rows = [
        {"name": t.name, "backend": t.backend, "summary": t.summary, "checked": t.checked, "requires": t.requires}
        | {"evidence": t.evidence, "host": t is here}
        for t in every().values()
    ]
    lines = (f"{t.name + ' (host)' * (t is here):26} {t.checked:16} {t.summary}" for t in every().values())
    print(json.dumps(rows, indent=2) if as_json else "\n".join(lines))
