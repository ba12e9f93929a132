"""The instructions, a module for each group. Importing a module enters its instructions in the engine's table."""

from opspec.runtime.sim.instructions import (  # noqa: F401
    async_copy,
    atomic,
    barrier,
    bitwise,
    bulk_copy,
    cluster,
    compare,
    convert,
    floating,
    integer,
    matrix,
    mbarrier,
    movement,
    ordering,
    system_calls,
    warp,
    warpgroup,
    wmma,
)
