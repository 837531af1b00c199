"""Saves compiling GPU kernels for tests that never read or run their machine code."""

from unittest.mock import patch


def without_machine_code():
    """Every kernel claims all of the shared memory, and spills nothing."""

    def headers(programs, target, progress):
        header = b'{"threads": 32, "spilled": 0, "tensor_maps": [], "shared": %d}\n' % target.shared_bytes
        return {program.symbol: header for program in programs}

    return patch("tscompile.codegen.gpu.backend.compile_programs", headers)
