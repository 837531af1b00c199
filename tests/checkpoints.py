"""Editing copies of checkpoints, and evaluating what the front end makes of them."""

import json
import shutil

import tiny
from safetensors.torch import load_file, save_file

from tscompile.frontend import read_source
from tscompile.ir.reference import Evaluator
from tscompile.source_model import reference_logits
from tsrun.sampling import Sampling
from tsrun.step import Output, Step


def edited(checkpoint, tmp_path, name, drop=(), **changes):
    shutil.copytree(checkpoint(name), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))
    return tmp_path


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def last_logits(model, ids, max_context=None, **reading):
    source, step = read_source(model, max_context, False, **reading), Step(128)
    step.add(ids, 0, [0])
    step.outputs.append(Output(len(ids) - 1, 0, Sampling(), 0))
    return Evaluator(source.graph, source.tensors.read)(step)[0]


def assert_matches(model, max_context=None, **reading):
    ids = tiny.tokens(100)
    expected = reference_logits(model, ids, **reading)[-1]
    assert tiny.error(last_logits(model, ids, max_context, **reading), expected) < 1e-5
