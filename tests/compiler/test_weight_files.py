"""Weights as people have them: each gives the right model, or a message that names the file and the remedy."""

import codecs
import json
import os
import random
import shutil

import pytest
import tiny
import torch
from checkpoints import assert_matches, edit_tensors, edited, last_logits
from safetensors.torch import load_file, save_file

from tscompile import BuildError
from tscompile.checkpoint.legacy import load_legacy

IDS = tiny.tokens(9)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def state(checkpoint, tmp_path):
    """The tensors of a model, whose configuration is in tmp_path."""
    shutil.copy(checkpoint("qwen2") / "config.json", tmp_path)
    return load_file(checkpoint("qwen2") / "model.safetensors")


@pytest.fixture
def is_right(checkpoint):
    return lambda model: torch.equal(last_logits(model, IDS), last_logits(checkpoint("qwen2"), IDS))


def save_shards(state, folder, stem, suffix, save):
    homes = {name: f"{stem}-{number % 2}{suffix}" for number, name in enumerate(state)}
    for shard in set(homes.values()):
        save({name: state[name] for name in state if homes[name] == shard}, folder / shard)
    (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("file", "container", "prefix"),
    [("pytorch_model.bin", None, ""), ("last.pt", "state_dict", "module."), ("a.pth", "model", "_orig_mod.module.")],
)
def test_pickled_weights(state, is_right, tmp_path, zipped, file, container, prefix):
    content = {prefix + name: torch.nn.Parameter(tensor) for name, tensor in state.items()}
    content = {container: content, "epoch": 3, "optimizer": {"lr": 0.1}} if container else content
    torch.save(content, tmp_path / file, _use_new_zipfile_serialization=zipped)
    (tmp_path / "training_args.bin").write_bytes(b"not weights")
    assert is_right(tmp_path)
    assert is_right(tmp_path / file)
    assert_matches(tmp_path / file)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_shards(state, is_right, tmp_path, zipped):
    def save(tensors, path):
        torch.save(tensors, path, _use_new_zipfile_serialization=zipped)

    save_shards(state, tmp_path, "pytorch_model", ".bin", save)
    assert is_right(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_cannot_run_code(state, tmp_path, zipped):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(state | {"extra": Folder()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(BuildError, match=r"pytorch_model.bin holds more than tensors.*mkdir"):
        last_logits(tmp_path, IDS)
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore:.*pickle.protocol")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_protocol_that_is_refused_gets_the_remedy(state, tmp_path, zipped):
    torch.save(state, tmp_path / "pytorch_model.bin", pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    with pytest.raises(BuildError, match=r"is not plain tensors.*state_dict"):
        last_logits(tmp_path, IDS)


def test_the_legacy_format_gives_shared_and_strided_tensors_and_none_past_their_storage(tmp_path):
    base, path = torch.arange(77.0), tmp_path / "model.bin"
    tensors = {"all": base, "part": base[7:].view(7, 10).T, "none": torch.zeros(0), "bf16": base[:9].bfloat16()}
    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_legacy(path), tensors, rtol=0, atol=0)
    path.write_bytes(path.read_bytes().replace(b"KM\x85", b"K\xff\x85", 1))  # the shape (77,)
    with pytest.raises(RuntimeError):
        load_legacy(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [([1], "holds a list"), ({"step": 1}, "'step' is not a dense tensor"), ({"model": {}, "module": {}}, "both")],
)
def test_pickles_that_are_not_a_model(state, tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(BuildError, match=message):
        last_logits(tmp_path, IDS)


@pytest.mark.parametrize("file", ["model.safetensors", "zipped.bin", "legacy.bin"])
def test_bad_downloads(state, tmp_path, file):
    if file.endswith(".bin"):
        torch.save(state, tmp_path / file, _use_new_zipfile_serialization=file == "zipped.bin")
    else:
        save_file(state, tmp_path / file)
    whole = (tmp_path / file).read_bytes()
    for length in (0, 1, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 20)):
        (tmp_path / file).write_bytes(whole[:length])
        with pytest.raises(BuildError, match=f"{file} is .*damaged.*Download it again"):
            last_logits(tmp_path, IDS)
    (tmp_path / file).write_bytes(POINTER)
    with pytest.raises(BuildError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        last_logits(tmp_path, IDS)


def test_only_indexed_shards_are_read(state, is_right, tmp_path):
    save_shards(state, tmp_path, "model", ".safetensors", save_file)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    save_file(zeros, tmp_path / "consolidated.safetensors")
    save_file(zeros | load_file(tmp_path / "model-1.safetensors"), tmp_path / "model-1.safetensors")
    assert is_right(tmp_path)
    (tmp_path / "model-0.safetensors").unlink()
    with pytest.raises(BuildError, match=r"model-0.safetensors is missing"):
        last_logits(tmp_path, IDS)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(BuildError, match="several files of weights and no index"):
        last_logits(tmp_path, IDS)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/tmp/model.safetensors", "..", 7])
def test_an_index_cannot_lead_out_of_its_folder(state, tmp_path, shard):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(state, shard)}))
    with pytest.raises(BuildError, match="a file in the same folder"):
        last_logits(tmp_path, IDS)


def test_wrappers_are_stripped_unless_names_then_collide(checkpoint, is_right, tmp_path):
    folder = edited(checkpoint, tmp_path, "qwen2")
    edit_tensors(folder, lambda tensors: {k.replace(".mlp.", "._orig_mod.mlp."): v for k, v in tensors.items()})
    assert is_right(folder)
    assert_matches(folder)
    edit_tensors(folder, lambda tensors: tensors | {"module.lm_head.weight": tensors["lm_head.weight"].clone()})
    with pytest.raises(BuildError, match=r"lm_head.weight twice"):
        last_logits(folder, IDS)


def test_files_from_windows_in_a_chinese_folder(state, is_right, tmp_path):
    (folder := tmp_path / "模型 [新]" / "千问 2").mkdir(parents=True)
    save_shards(state, folder, "权重 a", ".bin", torch.save)
    for path in (tmp_path / "config.json", *folder.glob("*.json")):
        text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False).replace("\n", "\r\n")
        (folder / path.name).write_bytes(codecs.BOM_UTF8 + text.encode())
    assert is_right(str(folder))
