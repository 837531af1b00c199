"""The JSON members of an artifact, as docs/artifact.md describes them."""

from typing import Any, NotRequired, TypedDict

FORMAT_VERSION = 1
LATEST_FORMAT_VERSION = 2  # the same with `ranks` or `state_pages`, which a reader of version 1 would overlook
MANIFEST = "manifest.json"
REFERENCE = "reference.json"
TOKENIZER_OUTLINE = "tokenizer/outline.json"
TOKENIZER_TOKENS = "tokenizer/tokens.json"
TOKENIZER_MERGES = "tokenizer/merges"

Backend = str  # cpu, cuda, hip, onnx, or the name of a driver from another package

# [region, byte offset]. A tensor map adds [rows, columns, row stride in elements].
Argument = list[Any]


class Chat(TypedDict):
    template: str | None
    variables: dict[str, str]


class ModelInfo(TypedDict):
    name: str
    family: str
    parameters: int
    vocabulary: int
    sampled_vocabulary: int
    max_context: int
    eos_ids: list[int]
    sampling: dict[str, Any]
    chat: Chat
    random_weights: bool


class Requirements(TypedDict):
    machine: NotRequired[str]
    features: NotRequired[list[str]]
    provider: NotRequired[str]
    capability: NotRequired[int]
    architecture: NotRequired[str]
    driver: NotRequired[int]
    shared: NotRequired[int]  # bytes of shared memory for one program
    multiprocessors: NotRequired[int]  # what the schedules suit; any number works


class TargetEntry(TypedDict):
    name: str
    backend: Backend
    requires: Requirements
    checked: str
    evidence: NotRequired[str]
    plan: str
    graph: NotRequired[str]
    report: NotRequired[str]


class Origin(TypedDict):
    repository: str | None
    revision: str | None
    licence: str | None
    files: dict[str, str]


class Manifest(TypedDict):
    format: int
    tools: dict[str, str]
    options: dict[str, Any]
    sources: NotRequired[dict[str, Origin]]
    ranks: NotRequired[int]
    model: ModelInfo
    targets: list[TargetEntry]
    sha256: dict[str, str]


class Reference(TypedDict):
    tokens: list[int]
    positions: list[int]
    ids: list[list[int]]  # for each position, the tokens whose logits are kept
    logits: list[list[float]]
    max_error: float


class Fill(TypedDict):
    seed: int
    mean: float
    deviation: float


class WeightEntry(TypedDict):
    name: str
    type: str
    dtype: str
    bytes: int
    member: NotRequired[str]
    members: NotRequired[list[str]]  # by rank, where they differ
    fill: NotRequired[Fill]


class TensorMap(TypedDict):
    dtype: str
    box: list[int]
    swizzle: int


class KernelEntry(TypedDict):
    name: str
    schedule: str
    code: str
    source: NotRequired[str]
    signature: NotRequired[list[str]]
    threads: NotRequired[int]
    shared: NotRequired[int]
    spilled: NotRequired[int]  # bytes of stack for each thread
    driver: NotRequired[int]  # the lowest that loads the code
    tensor_maps: NotRequired[list[TensorMap]]


class Launch(TypedDict):
    kernel: str
    grid: list[int]
    arguments: list[Argument]
    node: NotRequired[int]


class SumEntry(TypedDict):
    before: int  # the launch that follows it
    terms: int  # offsets in the arena
    result: int
    length: int
    dtype: str


class Choice(TypedDict):
    problem: str
    schedule: str
    count: int
    predicted_us: float


class GuidedEntry(TypedDict):
    """A GPU's sampler for steps with masks or logprobs."""

    after: int  # how many of the bucket's launches go ahead of these
    guides_offset: int
    extra_bytes: NotRequired[int]  # at the end of the bucket's arena, which only these use
    launches: list[Launch]


class Bucket(TypedDict):
    tokens: int
    arena_bytes: int
    logits_offset: int
    logits_stride: int
    launches: list[Launch]
    sums: NotRequired[list[SumEntry]]  # over the ranks, on a GPU
    guided: NotRequired[GuidedEntry]
    choices: list[Choice]
    scratch_per_page: NotRequired[int]


class DraftEntry(TypedDict):
    name: str
    reads_hidden: bool
    vocabulary: int
    max_context: int
    cost: float  # the weights that its step reads, as a share of the model's
    buckets: list[Bucket]


class Plan(TypedDict):
    page_tokens: int
    page_bytes: int
    state_pages: NotRequired[int]
    max_sequences: int
    weights: dict[str, WeightEntry]
    kernels: dict[str, KernelEntry]
    buckets: list[Bucket]
    draft: NotRequired[DraftEntry]
