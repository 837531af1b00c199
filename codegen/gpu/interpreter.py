"""Changes to Triton's interpreter: one that lets the kernels run, and two that halve their time."""

from dataclasses import replace
from functools import cache
from typing import Any


@cache
def adapt() -> None:
    from triton.language import int1
    from triton.runtime import interpreter

    builder, patch_language = interpreter.interpreter_builder, cache(interpreter._patch_lang)
    create_splat = builder.create_splat

    def splat(kind: Any, scalar: Any) -> Any:
        """A comparison has the type of its operands there, and a tile of that type is refused as a mask."""
        return create_splat(kind, interpreter.TensorHandle(scalar.data, int1) if scalar.data.dtype == bool else scalar)

    def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
        """A launch patches the language, so a function within it need not do that at every call."""
        patch_language(function.fn)
        return function.rewrite()(*arguments, **keywords)

    builder.create_splat, interpreter.InterpretedFunction.__call__ = splat, call
    builder.options = replace(builder.options, sanitize_overflow=False)  # whose findings only a debug build reports
