"""The program that qemu runs. It needs no C library, and calls functions for the process that started it.

A request on standard input is a function's address and seven arguments, and the reply is the function's result.
"""

from functools import cache

from tscompile.codegen.cpu import run_tool

# The trap instruction; then the registers of its result, the call's number and six arguments, and those it spoils.
_TRAPS = {
    "x86_64": ("syscall", "={rax},{rax},{rdi},{rsi},{rdx},{r10},{r8},{r9},~{rcx},~{r11}"),
    "aarch64": ("svc 0", "={x0},{x8},{x0},{x1},{x2},{x3},{x4},{x5}"),
    "riscv64": ("ecall", "={x10},{x17},{x10},{x11},{x12},{x13},{x14},{x15}"),
    "loongarch64": (
        "syscall 0",
        "={$r4},{$r11},{$r4},{$r5},{$r6},{$r7},{$r8},{$r9}" + "".join(f",~{{$r{n}}}" for n in range(12, 21)),
    ),
}
_X86_CALLS = {"read": 0, "write": 1, "mmap": 9, "sched_yield": 24, "clone": 56, "exit": 60, "exit_group": 231}
_CALLS = {"read": 63, "write": 64, "mmap": 222, "sched_yield": 124, "clone": 220, "exit": 93, "exit_group": 94}
CLONE_THREAD = 0x50F00  # shares memory, files, signal handlers and semaphores, in one thread group


def _source(machine: str) -> str:
    (trap, registers), numbers = _TRAPS[machine], _X86_CALLS if machine == "x86_64" else _CALLS

    def system(name: str, *arguments: object) -> str:
        words = ", ".join(f"i64 {word}" for word in (numbers[name], *arguments, 0, 0, 0, 0, 0, 0)[:7])
        return f"call i64 @ts_trap({words})"

    seven = ", ".join(f"i64 %a{i}" for i in range(7))
    loads = "".join(f"  %a{i} = load i64, ptr getelementptr (i64, ptr @request, i64 {i + 1})\n" for i in range(7))

    def fill(name: str, kind: str, fetch: str) -> str:
        """A loop over bytes, whose volatile store stops LLVM from turning it into a call of itself."""
        return f"""
define ptr @{name}(ptr %to, {kind} %from, i64 %size) {{
start:
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %body]
  %more = icmp ult i64 %i, %size
  br i1 %more, label %body, label %end
body:
  {fetch}
  %place = getelementptr i8, ptr %to, i64 %i
  store volatile i8 %byte, ptr %place
  %next = add i64 %i, 1
  br label %test
end:
  ret ptr %to
}}"""

    return f"""
@request = global [8 x i64] zeroinitializer
define i64 @ts_trap({seven}) alwaysinline {{
  %result = call i64 asm sideeffect "{trap}", "{registers},~{{memory}}"({seven})
  ret i64 %result
}}
define i64 @syscall({seven}) {{
  %result = call i64 @ts_trap({seven})
  ret i64 %result
}}
define i64 @sched_yield() {{
  %result = {system("sched_yield")}
  ret i64 %result
}}
define i64 @ts_map(i64 %size, i64 %protection, i64 %flags, i64 %file, i64 %offset) {{
  %address = {system("mmap", 0, "%size", "%protection", "%flags", "%file", "%offset")}
  ret i64 %address
}}
define i64 @ts_spawn(i64 %stack, ptr %work, i64 %pool, i64 %thread, i64 %threads) {{
  %id = {system("clone", CLONE_THREAD, "%stack")}
  %is_new = icmp eq i64 %id, 0
  br i1 %is_new, label %new, label %old
new:
  call void %work(i64 %pool, i64 %thread, i64 %threads)
  {system("exit")}
  unreachable
old:
  ret i64 %id
}}
define void @_start() "stackrealign" {{
  br label %listen
listen:
  %size = {system("read", 0, "ptrtoint (ptr @request to i64)", 64)}
  %whole = icmp eq i64 %size, 64
  br i1 %whole, label %answer, label %end
answer:
  %function = load ptr, ptr @request
{loads}
  %result = call i64 %function({seven})
  store i64 %result, ptr @request
  {system("write", 1, "ptrtoint (ptr @request to i64)", 8)}
  br label %listen
end:
  {system("exit_group")}
  unreachable
}}
{fill("memset", "i32", "%byte = trunc i32 %from to i8")}
{fill("memcpy", "ptr", "%source = getelementptr i8, ptr %from, i64 %i %byte = load i8, ptr %source")}
"""


@cache
def program(machine: str) -> bytes:
    clang = ["clang", f"--target={machine}-linux-gnu", "-O2", "-fno-pic", "-c"]
    return run_tool(["ld.lld", "-static"], {"guest.o": run_tool(clang, {"guest.ll": _source(machine).encode()})})
