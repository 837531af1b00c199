"""`tscompile draft`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tscompile.commands.options import ModelName, Revision


def draft(
    model: ModelName,
    traces: Annotated[Path, Option(help='JSON Lines: one {"messages": [...], "tools": [...]} a line, as for OpenAI.')],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder. Default: the model's name, with -draft.")
    ] = None,
    epochs: Annotated[int, Option(help="Passes over the transcripts.")] = 8,
    revision: Revision = None,
) -> None:
    """Train a draft head on transcripts, for `build --draft`."""
    from tscompile.training import train_draft

    result = train_draft(model, traces, output, epochs=epochs, revision=revision, progress=True)
    print(result.path)
    print(f"Trained on {result.transcripts} transcripts. On {result.held_out_tokens} tokens of {result.held_out} more:")
    for count, share in enumerate(result.acceptance, 1):
        print(f"  {count} in a row accepted: {share:.1%}")
