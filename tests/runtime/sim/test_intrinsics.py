"""Whatever NVRTC emits for CUDA's built-in functions, the simulator can decode."""

import numpy as np
import pytest

from opspec.runtime import sim
from opspec.runtime.sim.engine import routine
from tests.runtime.sim.kernels import compile_ptx, kernel_source

MATHS = """acos acosh asin atanh ceil cosh cospi cyl_bessel_i0 erfc erfcx erfinv exp10 exp2 floor j0 lgamma log10 logb
nearbyint normcdf rcbrt rint sinh sinpi sqrt tgamma trunc ilogb llrint llround lrint"""
MATHS_OF_TWO = "atan2 copysign fdim fmod hypot nextafter remainder rhypot"
CALLS = {
    "f[t]": "__expf __exp10f __logf __log10f __sinf __tanf __saturatef __frsqrt_rn __fsqrt_ru __frcp_rd __float2ull_ru",
    "f[t], f[n]": "__powf __fdividef __fadd_rz __fmul_ru __fdiv_rd",
    "d[t]": "__double2float_rz __double2hiint __double2uint_rd __drcp_ru __dsqrt_rz isinf isnan signbit",
    "d[t], d[n]": "__dadd_ru __dmul_rd __ddiv_rz",
    "d[t], n": "ldexp scalbn pow",
    "u[t]": "__brev __clz __ffs __popc __vabs4 __vabsss2 __vneg2 __uint2float_rz __syncthreads_and",
    "w[t]": "__brevll __clzll __ffsll __popcll __ull2double_ru __ll2float_rd",
    "u[t], u[n]": "__hadd __urhadd __mul24 __umulhi __vadd2 __vadd4 __vaddss4 __vsubus2 __vavgu4 __vcmplts4 __vmaxs4 "
    "__vminu2 __vabsdiffs2 __vabsdiffu4 __vsadu4 __vsads4 __vsetne4 __hiloint2double",
    "w[t], w[n]": "__mul64hi __umul64hi ullmin",
    "u[t], u[n], u[0]": "__byte_perm __funnelshift_lc __sad __usad __fns",
    "~0u, w[t]": "__match_any_sync __uni_sync",
    "~0u, d[t], n": "__shfl_up_sync",
    "w + t": "__ldg __ldcg __ldcs __ldlu __ldcv",
    "w + n, w[t]": "atomicAdd_block atomicMin atomicExch_system atomicOr",
    "d + n, d[t]": "atomicAdd",
}
STATEMENTS = """
__stcs(u + t, 1); __stwt(w + t, 1); __threadfence_system(); __nanosleep(10); d[0] += clock() + warpSize;
__syncwarp(u[0]);"""


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_every_instruction_of_the_built_in_functions_is_known(arch, monkeypatch):
    calls = [f"{name}({arguments})" for arguments, names in CALLS.items() for name in names.split()]
    for suffix, x in (("f", "f"), ("", "d")):
        calls += [f"{name}{suffix}({x}[t])" for name in MATHS.split()]
        calls += [f"{name}{suffix}({x}[t], {x}[n])" for name in MATHS_OF_TWO.split()]
    body = "".join(f"out[{number}] = {call};" for number, call in enumerate(calls)) + STATEMENTS
    arrays = {"f": np.float32, "d": np.float64, "u": np.uint32, "w": np.uint64, "out": np.float64}
    source = kernel_source(body, n=np.int32(0), **{name: np.zeros(1, dtype) for name, dtype in arrays.items()})
    module, refusals = sim.load(compile_ptx(source, arch)), set()
    monkeypatch.setattr(routine, "_refusal", refusals.add)
    blocks, steps = list(module.kernel("k").blocks), 0
    for block in blocks:
        steps += len(block.steps(()))
        if block.node.transfer == "call":
            blocks += block.callee(module.functions[block.call[1].target]).routine.blocks
    assert refusals == set()
    assert steps > 3000
