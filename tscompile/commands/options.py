"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

TOKENS = 768  # that `verify` compares
MODEL = Argument(help="A folder, a weights file, or [modelscope:]owner/name[/file] on a hub.")
ModelName = Annotated[str, MODEL]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a model on a hub.")]
Lora = Annotated[str | None, Option(help="A PEFT LoRA adapter for the model: a folder or a Hub id.")]
ArtifactPath = Annotated[Path, Argument(help="A .tsa file.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
