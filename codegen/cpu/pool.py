"""The thread pool. Every thread runs every kernel of a step, and a counting barrier separates the kernels."""

from typing import Any

from tscompile.codegen.cpu import isa, tir
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let
from tsrun.devices.cpu import MOST_ARGUMENTS

# Words of the pool's memory. Those that different threads write are on different cache lines.
ARRIVALS, GENERATION, TABLE, SLEEPERS, TURNS = 0, 64, 66, 128, 192
SPINS = 400  # before a waiting thread starts to yield its core
YIELDS = 4000  # before an idle worker sleeps: a millisecond or two, longer than the host needs between steps
FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE = 128, 129

_LOADS = "".join(
    f"  %at{i} = getelementptr i64, ptr %entry, i32 {i + 2}\n  %a{i} = load ptr, ptr %at{i}\n"
    for i in range(MOST_ARGUMENTS)
)
# An addition releases what the thread wrote and a read acquires it, which weakly ordered chips need.
_PRELUDE = f"""
define i32 @ts_add(ptr %word, i32 %amount) alwaysinline {{
  %old = atomicrmw add ptr %word, i32 %amount seq_cst
  ret i32 %old
}}
define i32 @ts_get(ptr %word) alwaysinline {{
  %value = load atomic i32, ptr %word acquire, align 4
  ret i32 %value
}}
define i32 @ts_pause() alwaysinline {{
  call void asm sideeffect "PAUSE", ""()
  ret i32 0
}}
define i64 @ts_peek(i64 %address) alwaysinline {{
  %word = inttoptr i64 %address to ptr
  %value = load i64, ptr %word
  ret i64 %value
}}
define i32 @ts_launch(i64 %address, ptr %pool, i32 %thread, i32 %threads) alwaysinline {{
  %entry = inttoptr i64 %address to ptr
  %kernel = load ptr, ptr %entry
{_LOADS}
  %status = call i32 %kernel(ptr %pool, i32 %thread, i32 %threads,
    {", ".join(f"ptr %a{i}" for i in range(MOST_ARGUMENTS))})
  ret i32 %status
}}
define i32 @ts_reached(i32 %count, i32 %turn) alwaysinline {{
  %lead = sub i32 %count, %turn
  %done = icmp sge i32 %lead, 0
  %flag = zext i1 %done to i32
  ret i32 %flag
}}
define i32 @ts_wrapping_add(i32 %a, i32 %b) alwaysinline {{
  %sum = add i32 %a, %b
  ret i32 %sum
}}
"""
KERNEL_PARAMETERS: dict[str, str | None] = {"pool": "i32", "thread": None, "threads": None}


def prelude() -> str:
    return _PRELUDE.replace("PAUSE", isa.current().pause)


def _get(pool: Memory, word: int) -> Expr:
    return tir.extern("int32", "ts_get", pool.address(word))


def _relax(tries: Variable) -> None:
    tir.first_case([(tries.value < SPINS, lambda: tir.execute("ts_pause")), (None, lambda: tir.execute("sched_yield"))])
    tries.set(tries.value + 1)


class Team:
    """One thread's view of the pool. Its turn is the count of arrivals at which the previous kernel is complete."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.pool, self._threads = values["pool"], values["threads"]
        self._turn = let(TURNS + index(values["thread"]) * 32)
        self.thread, self.threads = let(index(values["thread"])), let(index(values["threads"]))

    def arrive(self) -> None:
        self.pool.store(self._turn, tir.extern("int32", "ts_wrapping_add", self.pool.load(self._turn), self._threads))
        tir.execute("ts_add", self.pool.address(ARRIVALS), 1)

    def wait(self) -> None:
        """Every kernel calls this before it touches an activation. It may prefetch its weights first."""
        tries, turn = Variable(index(0)), let(self.pool.load(self._turn))
        with tir.repeat_while(tir.extern("int32", "ts_reached", _get(self.pool, ARRIVALS), turn) == 0):
            _relax(tries)

    def share(self, count: Expr) -> tuple[Expr, Expr]:
        """The start and stop of this thread's part of `count` items."""
        start, stop = (let(tir.divide(count * (self.thread + side), self.threads)) for side in (0, 1))
        return start, stop


def _run_table(pool: Memory, table: Expr, thread: Expr, threads: Expr) -> Team:
    team = Team({"pool": pool, "thread": thread, "threads": threads})
    entry = Variable(table)
    with tir.repeat_while(tir.extern("int64", "ts_peek", entry.value) != 0):
        tir.execute("ts_launch", entry.value, pool.address(0), thread, threads)
        team.arrive()
        entry.set(entry.value + (tir.extern("int64", "ts_peek", entry.value + 8) + 2) * 8)
    return team


def _futex(pool: Memory, operation: int, value: Expr) -> None:
    number = index(isa.current().futex)
    tir.execute("syscall", number, pool.address(GENERATION), index(operation), index(value), index(0))


def _run(values: dict[str, Any]) -> None:
    """Runs a table of launches, with the caller as thread 0. A null table ends the workers."""
    pool, table = values["pool"], let(tir.reinterpret("int64", values["table"].address(0)))
    pool.store(TABLE, tir.reinterpret("int32x2", table))
    tir.execute("ts_add", pool.address(GENERATION), 1)
    with tir.when(tir.extern("int32", "ts_add", pool.address(SLEEPERS), 0) > 0):
        _futex(pool, FUTEX_WAKE_PRIVATE, 2**31 - 1)
    with tir.when(table != 0):
        _run_table(pool, table, tir.splat(0, 1, "int32"), values["threads"]).wait()


def _work(values: dict[str, Any]) -> None:
    pool = values["pool"]
    seen, table = Variable(tir.splat(0, 1, "int32")), Variable(index(1))
    with tir.repeat_while(table.value != 0):
        tries = Variable(index(0))
        with tir.repeat_while(_get(pool, GENERATION) == seen.value):
            _relax(tries)
            with tir.when(tries.value > SPINS + YIELDS):
                tir.execute("ts_add", pool.address(SLEEPERS), 1)
                _futex(pool, FUTEX_WAIT_PRIVATE, seen.value)
                tir.execute("ts_add", pool.address(SLEEPERS), -1)
        seen.set(_get(pool, GENERATION))
        table.set(tir.reinterpret("int64", pool.load(TABLE, 2)))
        with tir.when(table.value != 0):
            _run_table(pool, table.value, values["thread"], values["threads"])


def functions() -> list[Any]:
    return [
        tir.function("pool_run", {"pool": "i32", "table": "i64", "threads": None}, prelude(), _run),
        tir.function("pool_work", {"pool": "i32", "thread": None, "threads": None}, "", _work),
    ]
