"""The instructions, a module for each group. Importing a module enters its instructions in `table`."""

from opspec.runtime.sim.instructions import (  # noqa: F401
    async_copy,
    atomic,
    barrier,
    bitwise,
    bulk_copy,
    compare,
    convert,
    floating,
    integer,
    matrix,
    mbarrier,
    movement,
    proxy,
    warp,
    warpgroup,
)
