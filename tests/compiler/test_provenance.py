import getpass
import hashlib
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import tscompile
from tscompile import provenance, summary
from tscompile.frontend import read_source
from tsrun.artifact import Artifact

BUILD = """
import sys, torch, tscompile
torch.set_num_threads(int(sys.argv[1]))
tscompile.build("tiny", "out.tsa", targets=sys.argv[2:], max_context=2, quant="int4", calibrate=False)
"""


@pytest.mark.parametrize(
    ("targets", "own"),
    [(["host"], ["TMPDIR"]), pytest.param(["h100", "host"], ["TMPDIR", "TSCOMPILE_CACHE"], marks=pytest.mark.slow)],
)
def test_builds_repeat_across_folders_times_hash_seeds_and_threads(checkpoint, tmp_path, targets, own):
    builds = []
    for number, folder in enumerate((tmp_path / "one", tmp_path / "另一个 folder"), 1):
        shutil.copytree(checkpoint("llama"), folder / "tiny", copy_function=shutil.copy)
        environment = os.environ | {"PYTHONHASHSEED": str(number), "TZ": f"UTC+{number}", "HF_TOKEN": "hf_made_up"}
        environment |= {name: str(folder) for name in own}
        command = [sys.executable, "-c", BUILD, str(number**2), *targets[:: 3 - 2 * number]]
        subprocess.run(command, cwd=folder, env=environment, check=True)
        builds.append((folder / "out.tsa").read_bytes())
    assert builds[0] == builds[1]
    for private in (tmp_path, sys.prefix, *tscompile.__path__, f"/{getpass.getuser()}/", "hf_made_up"):
        assert str(private).encode() not in builds[0]


def test_the_manifest_names_every_input_and_no_path(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3", shard_size="100KB"), tmp_path / "private-folder")
    used = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    (folder / "LICENSE").write_text("Terms")
    (folder / "optimizer.pt").write_text("not read")
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    (schedules := tmp_path / "schedules.json").write_text("{}")
    options = {"lora": tmp_path / "adapter", "schedules": schedules, "max_context": 2, "name": "助手"}
    with Artifact(tscompile.build(folder, tmp_path / "m.tsa", **options)) as artifact:
        manifest = artifact.manifest
        assert manifest["sources"]["model"] == {"repository": None, "revision": None, "licence": None, "files": used}
        assert set(manifest["sources"]["lora"]["files"]) == {"adapter_config.json", "adapter_model.safetensors"}
        assert manifest["options"]["schedules_sha256"] == hashlib.sha256(b"{}").hexdigest()
        assert manifest["model"]["name"] == "助手"
        assert artifact.read("licences/model/LICENSE") == b"Terms"
        assert artifact.mapping.find(b"private-folder") == artifact.mapping.find(bytes(tmp_path)) == -1


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        ("---\nlicense: mit\n---\n# Model\n", "mit"),
        ("\ufeff---\r\nlicense: other\r\nlicense_name: qwen\r\n---\r\n", "qwen"),
        ("---\nlicense:\n- mit\n- apache-2.0\n---", "mit, apache-2.0"),
        ("# Model\n\n---\nlicense: mit\n---\n", None),
        ("---\nlicense: [\n---\n", None),
        ("---\ndate: 2023-13-45\n---\n", None),
    ],
)
def test_the_licence_is_that_of_the_model_card(checkpoint, tmp_path, card, licence):
    shutil.copy(checkpoint("qwen3") / "config.json", tmp_path)
    (tmp_path / "README.md").write_bytes(card.encode())
    source = read_source(tmp_path, 2, random_weights=True)
    assert provenance.describe(source.locations["model"])[0]["licence"] == licence


@pytest.mark.slow
def test_a_hub_model_is_recorded_by_its_commit(smol, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    about = summary.summarise(tscompile.build(name, tmp_path / "m.tsa", max_context=2, random_weights=True))
    source = about["sources"]["model"]
    assert (source["repository"], source["licence"]) == (name, "apache-2.0")
    assert smol.endswith(f"/snapshots/{source['revision']}")
    assert f"from {name} at {source['revision']}, licence apache-2.0" in summary.as_text(about)
