"""The dense copy that a call makes of an array which its kernel cannot take as it is."""

import torch

from benchmarks.cases import Bar, Case, Contest
from benchmarks.peers import agrees_with, eager, plain_triton
from opspec.runtime.gpu import device, strided_copy


def _transposed(*shape: int) -> Contest:
    source = torch.randn(*shape[:-2], shape[-1], shape[-2], dtype=torch.bfloat16, device="cuda").mT
    target, size = torch.empty(shape, dtype=source.dtype, device="cuda"), source.element_size()
    strides = (tuple(size * stride for stride in array.stride()) for array in (source, target))
    copier = strided_copy.copier(device.get(source.get_device()), shape, *strides, size)

    def ours() -> torch.Tensor:
        copier(source.data_ptr(), target.data_ptr(), torch.cuda.current_stream().cuda_stream)
        return target

    def check() -> None:
        assert torch.equal(ours(), source)

    same = agrees_with(ours, tolerance=0)
    peers = plain_triton("copies.transposed", same, source) | eager(torch.Tensor.contiguous, same, source)
    return Contest(ours, check, peers, 2 * source.nbytes)


CASES = [
    Case(
        "strided_copy",
        "bf16 [4, 4096, 5120], transposed",
        "extra",
        lambda: _transposed(4, 4096, 5120),
        Bar("copy", 0.75, 0.9),
    ),
    Case("strided_copy", "bf16 [4, 4097, 5121], transposed", "ragged", lambda: _transposed(4, 4097, 5121)),
]
