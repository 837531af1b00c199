"""The Python API of a loaded artifact."""

import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import aclosing, closing
from itertools import pairwise
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.devices.base import Device
from tsrun.engine import Engine
from tsrun.errors import RequestError
from tsrun.reply import Generation, Reply, join
from tsrun.request import Intake, Options, Prompt, integers
from tsrun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tsrun.pump import Pump


class Model:
    """Made by `tsrun.load`. Threads and event loops may share it; their requests are batched."""

    def __init__(
        self,
        artifact: Artifact,
        tokenizer: Tokenizer,
        target: str,
        device: Device,
        prefix_cache: bool = True,
        speculate: bool = True,
    ) -> None:
        self.info = artifact.manifest["model"]
        self.target, self.tokenizer, self.engine = target, tokenizer, Engine(device)
        self._intake = Intake(self.info, tokenizer, device, prefix_cache=bool(prefix_cache), speculate=bool(speculate))
        self.context = self._intake.context  # the artifact's, unless the KV cache holds less
        self._pump: Pump | None = None
        self._starting = threading.Lock()
        self._close = weakref.finalize(self, self._release, self.engine, artifact)
        self._close.atexit = False  # the end of the process frees everything sooner

    @staticmethod
    def _release(engine: Engine, artifact: Artifact) -> None:
        with artifact:
            engine.close()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """The token ids that the model reads for a string, chat messages or token ids."""
        return self._intake.tokenize(prompt, options)

    def request(self, prompt: Prompt, options: Options) -> Reply:
        """A checked request, which has not started."""
        return self._intake.reply(prompt, options)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Generation]:
        """Yields each token as it is made, then a last piece with the finish reason. Bad requests raise at once."""
        return self._pieces(self.request(prompt, options))

    def _pieces(self, reply: Reply) -> Generator[Generation]:
        self.engine.add(reply.sequence)
        with closing(self.engine.tokens(reply.sequence)) as tokens:
            for token in tokens:
                yield reply.push(token)
                if reply.stopped:
                    break
        yield reply.finish()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continues a string or token ids, or answers chat messages."""
        return join(self.stream(prompt, **options))

    async def arequest(self, prompt: Prompt, options: Options) -> Reply:
        """`request` in a thread, as templates, tokenizing and grammars can take milliseconds."""
        import asyncio

        return await asyncio.to_thread(self.request, prompt, options)

    async def apieces(self, reply: Reply, alone: bool = False) -> AsyncGenerator[Generation]:
        """Runs a checked request. With `alone`, its first step may block the event loop."""
        with self._starting:
            if self._pump is None:
                from tsrun.pump import Pump

                self._pump = Pump(self.engine)
        async with aclosing(self._pump.tokens(reply.sequence, alone)) as tokens:
            async for token in tokens:
                yield reply.push(token)
                if reply.stopped:
                    break
        yield reply.finish()

    async def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Generation]:
        """`stream` for asyncio. Bad requests raise at the first piece."""
        async with aclosing(self.apieces(await self.arequest(prompt, options))) as pieces:
            async for piece in pieces:
                yield piece

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """`generate` for asyncio."""
        return join([piece async for piece in self.astream(prompt, **options)])

    def logits(
        self, prompt: Prompt, positions: Iterable[int] | None = None, *, stepwise: bool = False
    ) -> NDArray[np.float32]:
        """Logits as [positions, vocabulary], for every position by default.

        With `stepwise`, each position is computed alone, by the kernels that generate.
        """
        ids = self.tokenize(prompt)
        problem = f"positions are ascending whole numbers from 0 to {len(ids) - 1}."
        wanted = integers(range(len(ids)) if positions is None else positions, problem)
        if any(before >= after for before, after in pairwise([-1, *wanted, len(ids)])):
            raise RequestError(problem)
        return self.engine.logits(ids, wanted, stepwise)
