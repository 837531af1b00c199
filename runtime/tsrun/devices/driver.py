"""What a GPU device asks of a vendor's driver. Work is queued in order on one stream."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tsrun.artifact import Artifact
from tsrun.schema import KernelEntry


class Call(NamedTuple):
    """A launch with real addresses. An argument is (address,), or (address, rows, columns, stride) for a tensor map."""

    symbol: str
    kernel: KernelEntry
    grid: list[int]
    arguments: list[tuple[int, ...]]


class Sum(NamedTuple):
    """Over the ranks, of `length` values."""

    terms: int
    result: int
    length: int
    dtype: str


class Transfer(NamedTuple):
    address: int
    size: int
    read: Callable[[int, memoryview], None]  # fills a buffer with the bytes from an offset


class Driver(Protocol):
    def free_memory(self) -> int: ...

    def allocate(self, size: int) -> int: ...

    def allocate_shared(self, size: int) -> int:
        """Host memory that kernels can write, at the same address."""

    def reserve(self, size: int) -> int:
        """Address space, which need have no memory behind it until `commit`."""

    def commit(self, address: int, size: int) -> None:
        """Backs at least the first `size` bytes of a reservation. New memory holds zeros."""

    def start_transfers(self, transfers: list[Transfer]) -> Callable[[], None]:
        """Uploads in the background; the result waits until all of it is on the device."""

    def write(self, address: int, data: bytes) -> None: ...

    def read(self, address: int, size: int) -> bytearray: ...

    def copy(self, destination: int, source: int, size: int) -> None:
        """Either address may be device memory or shared memory."""

    def zero(self, address: int, size: int) -> None: ...

    def record(self, artifact: Artifact, calls: list[Call | Sum]) -> Callable[[], None]:
        """Prepares launches once; the result queues them all."""

    def mark(self, ticket: int) -> Callable[[], None]:
        """The result waits for everything queued so far. A ticket is reused only after that."""

    def close(self) -> None: ...
