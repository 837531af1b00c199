"""An ONNX file, its external data and the settings beside it."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
from numpy.typing import NDArray

from tscompile.checkpoint.config import Config, read_config, read_json
from tscompile.checkpoint.files import brief, damaged, whole
from tscompile.checkpoint.source import Location
from tscompile.errors import CheckpointError


def read_export_config(folder: Path) -> Config:
    """onnxruntime-genai's builder writes its own file in place of config.json."""
    if not (path := folder / "genai_config.json").exists():
        return read_config(folder)
    settings = Config(read_json(path), path.name)
    model = Config(settings.section("model"), path.name)
    values = {"model_type": model.get("type"), "eos_token_id": model.get("eos_token_id")}
    values["max_position_embeddings"] = model.integer("context_length", least=2)
    return Config(settings.section("search") | values, path.name)


def load(path: Path) -> onnx_ir.Model:
    whole(path)
    try:
        model = onnx_ir.load(path)
    except Exception as error:  # from protobuf, or from onnx-ir
        raise damaged(path, brief(error)) from None
    if not model.graph.outputs or "" not in model.opset_imports:
        raise damaged(path, "it holds no whole graph")
    return model


def _data_file(graph: Path, recorded: str, location: Location) -> Path:
    """Links are followed only within the model's folder or, for a snapshot in a hub's cache, within that cache."""
    folder = graph.parent.resolve()
    cache = next((above.parent.parent for above in folder.parents[:2] if above.name == "snapshots"), folder)
    if "\0" not in recorded and not Path(recorded).is_absolute() and ".." not in Path(recorded).parts:
        location.fetch([path := graph.parent / recorded])
        if path.resolve().is_relative_to(cache):
            return whole(path)
    raise CheckpointError(f"{graph} takes data from {recorded!r}, which is outside its folder. Put the data beside it.")


def read_initializers(model: onnx_ir.Model, location: Location) -> dict[onnx_ir.Value, NDArray[Any]]:
    """External data is mapped, not read."""
    assert location.onnx
    arrays: dict[onnx_ir.Value, NDArray[Any]] = {}
    files: dict[str, tuple[Path, NDArray[np.uint8]]] = {}
    for value in model.graph.initializers.values():
        tensor, path = value.const_value, location.onnx
        assert tensor is not None
        if tensor.dtype.bitwidth < 8:
            raise CheckpointError(f"in {path}, {value.name} is {tensor.dtype}. Export it packed, for MatMulNBits.")
        try:
            if not isinstance(tensor, onnx_ir.ExternalTensor):
                arrays[value] = tensor.numpy()
                continue
            if (recorded := str(tensor.location)) not in files:
                path = _data_file(location.onnx, recorded, location)
                files[recorded] = path, np.memmap(path, np.uint8, "r")
            path, data = files[recorded]
            array = np.frombuffer(data, tensor.dtype.numpy(), tensor.size, tensor.offset or 0)
            arrays[value] = array.reshape(tensor.shape.numpy())
        except ValueError as error:
            raise damaged(path, f"{value.name}: {error}") from None
    return arrays
