"""One executable file: a page of shell, the runtime as a tar file, then the artifact, which is mapped in place."""

import hashlib
import os
from typing import IO

from tscompile.packaging import runtime
from tsrun.artifact import MEMBER_ALIGNMENT, Artifact

SIGNATURE = b"#!/bin/sh\n# tsrun with a model, from `tscompile package`.\n"
SCRIPT = """\
cache=${{TSRUN_CACHE:-${{XDG_CACHE_HOME:-$HOME/.cache}}/tsrun}}
fail() {{ echo "error: $1" >&2; exit 1; }}
if [ ! -x "$cache/{name}/{python}" ]; then
    [ "$(uname -m)" = {machine} ] || fail "this package needs an {machine} processor. Make one for $(uname -m)."
    remedy="Set TSRUN_CACHE to a folder with {megabytes} MB free, where you can write and run programs."
    mkdir -p "$cache" && draft=$(mktemp -d "$cache/.draft-XXXXXX") || fail "cannot unpack into $cache. $remedy"
    trap 'rm -rf "$draft"' EXIT
    trap 'exit 130' HUP INT TERM
    [ "$(wc -c <"$0")" -ge {total} ] || fail "$0 is truncated. Copy it again."
    dd bs={block} skip=1 count={blocks} <"$0" 2>/dev/null | tar -xof - -C "$draft" ||
        fail "cannot unpack into $cache. $remedy"
    mv "$draft/tsrun" "$draft/{name}"
    mv "$draft/{name}" "$cache" 2>/dev/null  # fails if another start was quicker
    rm -rf "$draft"
    [ -x "$cache/{name}/{python}" ] || fail "cannot run what is in $cache/{name}. Delete that folder. $remedy"
fi
exec "$cache/{name}/{python}" {arguments} "$0" "$@"
exit 126
"""


def write(file: IO[bytes], artifact: Artifact, machine: str) -> None:
    archive = runtime.archive(machine)
    padding = bytes(-len(archive) % MEMBER_ALIGNMENT)
    script = SCRIPT.format(
        name=f"{machine}-{hashlib.sha256(archive).hexdigest()[:24]}",
        machine=machine,
        python=runtime.PYTHON,
        arguments=" ".join(runtime.ARGUMENTS),
        megabytes=len(archive) // 10**7 * 10 + 20,
        block=MEMBER_ALIGNMENT,
        blocks=(len(archive) + len(padding)) // MEMBER_ALIGNMENT,
        total=MEMBER_ALIGNMENT + len(archive) + len(padding) + artifact.size,
    )
    file.writelines([(SIGNATURE + script.encode()).ljust(MEMBER_ALIGNMENT, b"\n"), archive, padding, artifact.mapping])
    mode = os.fstat(file.fileno()).st_mode
    os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2)
