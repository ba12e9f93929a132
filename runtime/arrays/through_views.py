"""How a launcher takes views, which stand for the arrays of any library. Its `stream` argument is then a Place."""

from typing import NamedTuple

from opspec.codegen.python.snippets import Snippets
from opspec.runtime.arrays.library import Library


class Place(NamedTuple):
    library: Library  # that allocates; the launcher is called inside its `on_stream`
    device: int
    handle: int


def snippets(device: int) -> Snippets:
    return Snippets(
        names={"device": device},
        native_dtype=lambda format: format,
        dtype="{}.format",
        strides="{}.strides",
        strides_in_bytes=True,
        address="{}.address",
        is_unfit="{}.device != device",
        is_unwritable="not {}.writable",
        handle="stream.handle",
        allocate="stream.library.empty({shape}, {dtype}, device)",
        allocate_strided="stream.library.empty({shape}, {dtype}, device, {strides})",
        reserve="stream.library.workspace({size}, device, handle)",
        fresh_address="stream.library.address({})",
        fresh_seed="stream.library.fresh_seed(device, handle)",
    )
