"""Move the elements of a device array to the host and back."""

import dataclasses

import numpy as np

from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.gpu import driver
from opspec.runtime.gpu.device import Device


def mirror(view: View, stretch: np.ndarray, start: int) -> np.ndarray:
    """The elements of `view` within a host copy of the device bytes from `start` on."""
    address = stretch.ctypes.data + view.address - start
    return dataclasses.replace(view, address=address, device=HOST, writable=True, owner=stretch).numpy()


def fetch(device: Device, start: int, end: int, stream: int) -> np.ndarray:
    stretch = np.empty(end - start, np.uint8)
    _fetch_into(stretch, device, start, stream)
    return stretch


def _fetch_into(stretch: np.ndarray, device: Device, start: int, stream: int) -> None:
    with device.current():
        if stretch.size:
            driver.call("cuMemcpyDtoHAsync", stretch.ctypes.data, start, stretch.size, stream)
        driver.call("cuStreamSynchronize", stream)


def send(device: Device, start: int, source: int, size: int, stream: int) -> None:
    if size:
        with device.current():
            driver.call("cuMemcpyHtoDAsync", start, source, size, stream)  # returns once pageable memory is staged


def download(device: Device, view: View, stream: int) -> np.ndarray:
    """Wait for the stream, and return a host copy of a device array."""
    start, end = view.span
    stretch = np.empty(end - start, np.uint8)
    mirrored = mirror(view, stretch, start)  # before the wait, while the device is still busy
    _fetch_into(stretch, device, start, stream)
    return mirrored


def upload(device: Device, view: View, values: np.ndarray, stream: int) -> None:
    stretch = fetch(device, *view.span, stream)  # a strided view has gaps to keep
    mirror(view, stretch, view.span[0])[...] = values
    send(device, view.span[0], stretch.ctypes.data, stretch.size, stream)
