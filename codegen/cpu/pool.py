"""The thread pool. A kernel is one or more phases, each in as many parts as there are threads.

A thread takes its own part, and then any that nobody has begun, so one that loses its core delays the others only
if it is in the middle of a part.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tscompile.codegen.cpu import isa, tir
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let
from tsrun.devices.cpu import MOST_ARGUMENTS

# Words of the pool's memory. Those that different threads write are on different cache lines.
DONE, GENERATION, TABLE, FIRST_TURN, SLEEPERS, CLAIMS = 0, 64, 66, 68, 128, 192
PATIENCE = 128  # spins before a waiting thread looks for parts to take over
SPINS = 400  # before a waiting thread starts to yield its core
YIELDS = 4000  # before an idle worker sleeps: a millisecond or two, longer than the host needs between steps
FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE = 128, 129
AHEAD = -1  # as a phase: only request the first weights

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
define i32 @ts_put(ptr %word, i32 %value) alwaysinline {{
  store atomic i32 %value, ptr %word release, align 4
  ret i32 0
}}
define i32 @ts_swap(ptr %word, i32 %old, i32 %new) alwaysinline {{
  %pair = cmpxchg ptr %word, i32 %old, i32 %new monotonic monotonic
  %swapped = extractvalue {{ i32, i1 }} %pair, 1
  %flag = zext i1 %swapped to i32
  ret i32 %flag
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
define i32 @ts_launch(i64 %address, i32 %phase, i32 %part, i32 %parts) alwaysinline {{
  %count = alloca i32, align 64
  %entry = inttoptr i64 %address to ptr
  %kernel = load ptr, ptr %entry
{_LOADS}
  call i32 %kernel(ptr %count, i32 %phase, i32 %part, i32 %parts,
    {", ".join(f"ptr %a{i}" for i in range(MOST_ARGUMENTS))})
  %phases = load i32, ptr %count
  ret i32 %phases
}}
define i32 @ts_reached(ptr %word, i32 %turn) alwaysinline {{
  %count = call i32 @ts_get(ptr %word)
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
KERNEL_PARAMETERS: dict[str, str | None] = {"phase_count": "i32", "phase": None, "part": None, "parts": None}


class Team:
    """One call's part of a kernel. Phases run in order, and share nothing but memory."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._phase, self.part, self.parts = (let(index(values[name])) for name in ("phase", "part", "parts"))
        self._count, self._phases = values["phase_count"], 0

    def ahead(self) -> Any:
        """For requesting weights while earlier kernels run. Nothing else may be relied on."""
        return tir.when(self._phase == AHEAD)

    @contextmanager
    def phase(self, times: int = 1) -> Iterator[Expr]:
        """Adds so many phases with the same code, and gives the number of this one among them."""
        number = let(self._phase - self._phases)
        self._phases += times
        with tir.when(number >= 0), tir.when(number < times):
            yield number

    def close(self) -> None:
        """Ends the kernel, by telling the pool how many phases it has."""
        self._count.store(0, _word(self._phases))

    def share(self, count: Expr) -> tuple[Expr, Expr]:
        """The start and stop of this part of `count` items."""
        start, stop = (let(tir.divide(count * (self.part + side), self.parts)) for side in (0, 1))
        return start, stop

    @contextmanager
    def each(self, count: Expr) -> Iterator[Expr]:
        """A phase that goes through this part's share of `count` items."""
        with self.phase():
            start, stop = self.share(count)
            with tir.loop(stop, start) as item:
                yield item

    @contextmanager
    def in_turn(self, dealt: Variable) -> Iterator[None]:
        """Deals out one more item, and runs the body if it falls to this part."""
        with tir.when(tir.remainder(dealt.value, self.parts) == self.part):
            yield
        dealt.set(dealt.value + 1)


def _word(value: Expr) -> Expr:
    return tir.splat(value, 1, "int32").astype("int32")


def _get(pool: Memory, word: Expr) -> Expr:
    return let(tir.extern("int32", "ts_get", pool.address(word)))


def _relax(tries: Variable) -> None:
    tir.first_case([(tries.value < SPINS, lambda: tir.execute("ts_pause")), (None, lambda: tir.execute("sched_yield"))])
    tries.set(tries.value + 1)


class _Walk:
    """One thread's way through a table. A phase's turn is the count of finished parts at which it opens.

    A part's claim holds the turn until a thread takes it. So one that comes late, even by whole steps, takes nothing.
    """

    def __init__(self, pool: Memory, values: dict[str, Any], turn: Expr) -> None:
        self.pool, self.thread, self.threads = pool, values.get("thread", _word(0)), values["threads"]
        self.turn, self.helped = Variable(turn), Variable(index(0))

    def _end(self) -> Expr:
        return tir.extern("int32", "ts_wrapping_add", self.turn.value, self.threads)

    def _take(self, entry: Expr, phase: Expr, part: Expr) -> Expr:
        claim, taken = CLAIMS + index(part) * 32, Variable(index(0))
        with tir.when(_get(self.pool, claim) == self.turn.value):
            taken.set(index(tir.extern("int32", "ts_swap", self.pool.address(claim), self.turn.value, self._end())))
        with tir.when(taken.value != 0):
            tir.execute("ts_launch", entry, _word(phase), _word(part), self.threads)
            tir.execute("ts_add", self.pool.address(DONE), 1)
        return taken.value

    def _finish(self, entry: Expr, phase: Expr) -> None:
        tries = Variable(tir.minimum(self.helped.value, 1) * PATIENCE)
        self.helped.set(index(0))
        with tir.repeat_while(tir.extern("int32", "ts_reached", self.pool.address(DONE), self._end()) == 0):
            with tir.when(tries.value == PATIENCE), tir.loop(self.threads, 1) as other:
                taken = self._take(entry, phase, tir.remainder(index(self.thread) + other, index(self.threads)))
                self.helped.set(self.helped.value + taken)
            _relax(tries)
        self.turn.set(self._end())

    def run(self, table: Expr) -> None:
        entry, phases = Variable(table), Variable(index(0))

        def look_ahead() -> None:
            phases.set(index(0))
            with tir.when(tir.extern("int64", "ts_peek", entry.value) != 0):
                count = tir.extern("int32", "ts_launch", entry.value, _word(AHEAD), self.thread, self.threads)
                phases.set(index(count))

        look_ahead()
        with tir.repeat_while(phases.value > 0):
            here, count = let(entry.value), let(phases.value)
            entry.set(here + (tir.extern("int64", "ts_peek", here + 8) + 2) * 8)
            with tir.loop(count) as phase:
                self._take(here, phase, self.thread)
                with tir.when(phase == count - 1):
                    look_ahead()
                self._finish(here, phase)


def _futex(pool: Memory, operation: int, value: Expr) -> None:
    number = index(isa.current().futex)
    tir.execute("syscall", number, pool.address(GENERATION), index(operation), index(value), index(0))


def _run(values: dict[str, Any]) -> None:
    """Runs a table of launches, with the caller as thread 0. A null table ends the workers.

    The generation is odd while the table and its first turn are being written.
    """
    pool, table = values["pool"], let(tir.reinterpret("int64", values["table"].address(0)))
    turn, halves = _get(pool, DONE), let(tir.reinterpret("int32x2", table))
    tir.execute("ts_add", pool.address(GENERATION), 1)
    for word, value in enumerate((tir.shuffle([halves], [0]), tir.shuffle([halves], [1]), turn), TABLE):
        tir.execute("ts_put", pool.address(word), value)
    tir.execute("ts_add", pool.address(GENERATION), 1)
    with tir.when(tir.extern("int32", "ts_add", pool.address(SLEEPERS), 0) > 0):
        _futex(pool, FUTEX_WAKE_PRIVATE, 2**31 - 1)
    with tir.when(table != 0):
        _Walk(pool, values, turn).run(table)


def _work(values: dict[str, Any]) -> None:
    pool = values["pool"]
    seen, working = Variable(_word(0)), Variable(index(1))
    with tir.repeat_while(working.value != 0):
        tries = Variable(index(0))
        with tir.repeat_while(tir.extern("int32", "ts_get", pool.address(GENERATION)) == seen.value):
            _relax(tries)
            with tir.when(tries.value > SPINS + YIELDS):
                tir.execute("ts_add", pool.address(SLEEPERS), 1)
                _futex(pool, FUTEX_WAIT_PRIVATE, seen.value)
                tir.execute("ts_add", pool.address(SLEEPERS), -1)
        seen.set(_get(pool, GENERATION))
        low, high, turn = (_get(pool, word) for word in (TABLE, TABLE + 1, FIRST_TURN))
        with tir.when((seen.value & 1) == 0), tir.when(_get(pool, GENERATION) == seen.value):
            working.set(tir.reinterpret("int64", tir.shuffle([low, high], range(2))))
            with tir.when(working.value != 0):
                _Walk(pool, values, turn).run(working.value)


def functions() -> list[Any]:
    prelude = _PRELUDE.replace("PAUSE", isa.current().pause)
    return [
        tir.function("pool_run", {"pool": "i32", "table": "i64", "threads": None}, prelude, _run),
        tir.function("pool_work", {"pool": "i32", "thread": None, "threads": None}, "", _work),
    ]
