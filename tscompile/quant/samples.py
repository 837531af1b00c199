"""Calibration text as steps, and a walk over a graph that holds one layer's weights and activations at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer

from tscompile.errors import BuildError
from tscompile.ir.graph import Graph, Node
from tscompile.ir.reference import Evaluator, step_inputs
from tscompile.ir.weights import Reader, operand
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

CORPUS = Path(__file__).with_name("calibration.txt")
SEQUENCE_TOKENS, MOST_SEQUENCES, FEWEST_TOKENS = 512, 48, 256
MOST_CHARACTERS = 1 << 21  # read from the start of the file


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def start_of(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}. Give a UTF-8 text file.") from None
    except UnicodeDecodeError:
        raise BuildError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def read_sequences(path: Path | None, tokenizer: bytes | None, max_context: int, vocabulary: int) -> list[list[int]]:
    """Pieces spread evenly over the text. Each begins as a prompt does, with the tokenizer's own opening tokens.

    With no tokenizer, the tokens are random.
    """
    if tokenizer is None and path:
        raise BuildError(f"the checkpoint has no tokenizer to read {path} with. Add one, or leave out that file.")
    if tokenizer is None:
        shape = (MOST_SEQUENCES, min(SEQUENCE_TOKENS, max_context))
        return list(torch.randint(vocabulary, shape, generator=torch.Generator()).tolist())
    text, library = start_of(path or CORPUS, MOST_CHARACTERS), Tokenizer.from_str(tokenizer.decode())
    ids = [token for token in library.encode(text, add_special_tokens=False).ids if token < vocabulary]
    if len(ids) < FEWEST_TOKENS:
        raise BuildError(f"{path or CORPUS} has {len(ids)} tokens. Give at least {FEWEST_TOKENS}; 16,000 is ample.")
    opening = library.encode("").ids
    size = max(1, min(SEQUENCE_TOKENS, max_context) - len(opening))
    return spread([opening + ids[start : start + size] for start in range(0, len(ids), size)], MOST_SEQUENCES)


def spread(sequences: list[list[int]], most: int) -> list[list[int]]:
    count = min(most, len(sequences))
    return [sequences[index * len(sequences) // count] for index in range(count)]


class Walk:
    """Whole sequences on their way through a graph. A value is dropped after its last reader."""

    def __init__(self, graph: Graph, read: Reader, sequences: list[list[int]]) -> None:
        self.graph, self.read, self.step = graph, read, Step(max(map(len, sequences)))
        for page, sequence in enumerate(sequences):
            self.step.add(sequence, 0, [page])
        self.step.outputs = [Output(row, 0, Sampling(), 0) for row in range(len(self.step.tokens))]
        self.values = {name: value.to(device()) for name, value in step_inputs(self.step).items()}

    def weight(self, name: str) -> torch.Tensor:
        return operand(self.graph.constants[name], self.read).to(device())

    def compute(self, node: Node, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with device():
            return Evaluator(self.graph, self.read).apply(node, inputs, self.step)

    def advance(self, node: Node, compute: Callable[..., tuple[torch.Tensor, ...]] | None = None) -> None:
        """`compute`, if given, takes the node's first input and stands in for the node."""
        if compute:
            results = compute(self.values[node.inputs[0]])
        else:
            results = self.compute(node, [self.values[n] if n in self.values else self.weight(n) for n in node.inputs])
        self.values.update(zip(node.outputs, results, strict=True))
        for name in node.inputs:
            if self.graph.readers[name][-1] is node:
                self.values.pop(name, None)

    def nodes(self, progress: Callable[[int, int], None]) -> Iterator[Node]:
        """All but the last, whose logits would be too large to hold."""
        for done, node in enumerate(self.graph.nodes[:-1], 1):
            yield node
            progress(done, len(self.graph.nodes) - 1)
