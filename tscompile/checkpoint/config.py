"""A JSON settings file, read with types, and with a record of which settings were used."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tscompile.checkpoint.files import whole
from tscompile.errors import CheckpointError

LARGEST = 2**31 - 1


def is_positive(value: Any) -> bool:
    """Whether the value is a number that is still positive and finite in fp32."""
    return type(value) in (int, float) and bool(1e-38 < value < 1e38)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(whole(path).read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}. Give a whole checkpoint's folder.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Download it again.")
    return value


class Config:
    """A getter's default serves when the setting is absent or null. With no default, the setting is required."""

    def __init__(self, values: Mapping[str, Any], origin: str = "config.json") -> None:
        self.values, self.origin = values, origin
        self._used: set[str] = set()

    def refuse(self, name: str, remedy: str) -> NoReturn:
        state = f"is {json.dumps(self.values[name])[:200]}" if name in self.values else "is missing"
        raise CheckpointError(f"in {self.origin}, {name} {state}; {remedy}.")

    def get(self, name: str, default: Any = None) -> Any:
        self._used.add(name)
        value = self.values.get(name)
        return default if value is None else value

    def integer(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value <= LARGEST or value % 1:
            self.refuse(name, f"it must be a whole number from {least} to {LARGEST}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if not is_positive(value):
            self.refuse(name, "it must be a positive number that fp32 can hold")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            self.refuse(name, "it must be true or false")
        return bool(value)

    def choice[T](self, name: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, f"tscompile implements {', '.join(choices)}")
        return choices[value]

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            self.refuse(name, "it must be a JSON object")
        return value

    def only(self, neutral: Mapping[str, Any]) -> None:
        """Refuses each of these settings unless it has the value that turns it off."""
        for name, off in neutral.items():
            if self.get(name, off) != off:
                self.refuse(name, "tscompile does not implement that. Use a checkpoint without it")

    def inert(self, *names: str) -> None:
        """Marks settings that have no effect in this family."""
        self._used.update(names)

    def unused(self, inert: Collection[str] = ()) -> list[str]:
        return [name for name, value in self.values.items() if name not in {*self._used, *inert} and value is not None]


def read_config(folder: Path) -> Config:
    """A model with several parts nests its text model's settings. Those win, except in naming the whole model."""
    outer = Config(read_json(folder / "config.json"))
    inner = {name: value for name, value in outer.section("text_config").items() if value is not None}
    whole_model = {name: outer.get(name) for name in ("model_type", "architectures", "eos_token_id") if outer.get(name)}
    if whole_model.get("architectures") == ["MiniMaxM2ForCausalLM"] and whole_model.get("model_type") == "mixtral":
        whole_model["model_type"] = "minimax_m2"  # the first MiniMax M2 checkpoints borrowed that name
    return Config({name: value for name, value in outer.values.items() if name != "text_config"} | inner | whole_model)
