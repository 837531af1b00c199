"""Mean KL of a GGUF file under llama.cpp, on the same footing as `tscompile verify`."""

import argparse
from pathlib import Path

import llama_cpp
import torch
from tokenizers import Tokenizer

from tscompile.source_model import reference_logits
from tscompile.verify import agreement

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path, help="the folder that the GGUF files were made from")
parser.add_argument("gguf", nargs="+")
parser.add_argument("--tokens", type=int, default=1536)
options = parser.parse_args()
tokenizer = Tokenizer.from_file(str(options.checkpoint / "tokenizer.json"))
for text in sorted(Path(__file__).with_name("texts").glob("*.txt")):
    ids = tokenizer.encode(text.read_text("utf-8")).ids[: options.tokens]
    expected = reference_logits(options.checkpoint, ids)
    for path in options.gguf:
        model = llama_cpp.Llama(path, n_ctx=len(ids), logits_all=True, verbose=False)
        model.eval(ids)
        print(text.stem, Path(path).name, agreement(expected, torch.from_numpy(model.scores[: len(ids)])))
