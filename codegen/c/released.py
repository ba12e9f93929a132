"""The C functions that release 0.1.0 exported for the library's ops. Programs are written against their parameters.

Where an op has gained arguments or another name, its released function remains, and calls today's with those left out.
"""

import dataclasses
from dataclasses import dataclass

from opspec.codegen.c.signature import Argument, arguments
from opspec.codegen.migrations import FORMER, Former, current_name
from opspec.codegen.origin import is_library
from opspec.spec.declaration import Declaration

_PARAMETERS = {
    "attention_entropy": "x x_has_L scale out T R L B N D",
    "attention_figures": "raw_keys decoded_keys raw_values decoded_values query top_k figures F BATCH T D DV G",
    "average_linkage": "similarity labels T B N num_clusters",
    "block_dequant": "q scale out T BATCH M K",
    "cosine_similarity": "x eps out T B N D",
    "dispatch_probability": "topk_ids log2phy_prob log2phy_map random_vals seed offset out ID SLOT IDS E MAX_COPIES",
    "find_nonfinite": "x found F BATCH",
    "fused_stack_quant": "xs pow2 eps q scale T N M K",
    "fused_stack_transpose_quant": "xs pow2 eps q scale T N M K",
    "gumbel_logits": "saliency temperature seed offset out T B N",
    "gumbel_softmax": "saliency temperature seed offset out T B N",
    "last_layer": "x x_has_L out T L B N D",
    "normalised_exponentials": "logits probabilities F BATCH T",
    "saliency_merge": "x mass labels out T MASS LABEL B N D num_clusters",
    "scaled_dots": "query keys logits F BATCH D T",
    "selective_scan": (
        "u u_strides dt dt_strides A B B_strides C C_strides D state fp8_input y T BATCH LENGTH CHANNELS STATE_DIM"
    ),
    "selective_step": (
        "u u_strides dt dt_strides A B B_strides C C_strides D state fp8_input y T BATCH CHANNELS STATE_DIM"
    ),
    "ssd_scan": (
        "x x_strides dt dt_strides A B B_strides C C_strides D D_has_HEAD_DIM z z_strides dt_bias dt_softplus "
        "dt_limit initial_state cu_seqlens y final_state T DT AT SKIP BIAS INDEX BATCH LENGTH HEADS HEAD_DIM GROUPS "
        "STATE_DIM BOUNDS"
    ),
    "ssd_step": (
        "state state_strides x x_strides dt dt_strides A B B_strides C C_strides D D_has_HEAD_DIM z z_strides dt_bias "
        "dt_softplus dt_limit slots pad_slot y STATE T DT RATE SKIP BIAS INDEX SLOTS HEADS HEAD_DIM STATE_DIM BATCH "
        "GROUPS"
    ),
    "token_mass": "saliency selection epsilon out B N",
    "token_saliency": "entropy out B N",
    "weighted_values": "probabilities values aggregates P F BATCH T D",
}
_POINTER_TYPES = {("ssd_scan", "initial_state"): "const float *"}  # arrays that have since gained dtypes


@dataclass(frozen=True)
class Released:
    name: str
    arguments: list[Argument]  # those of today's that it has
    passed: list[str]  # the C expression for each of today's


def released(op: Declaration) -> Released | None:
    """The op's released function, unless it has none or today's is the same."""
    name = next((name for name in _PARAMETERS if current_name(name) == op.name), None)
    if name is None or not is_library(op):
        return None
    former, today = FORMER.get(name, Former(name)), {argument.name: argument for argument in arguments(op)}
    kept = [former.arguments.get(parameter, parameter) for parameter in _PARAMETERS[name].split()]
    if (name, kept) == (op.name, list(today)):
        return None
    passed = [n if n in kept else former.split_dtypes.get(n) or _left_out(op, one) for n, one in today.items()]
    typed = [dataclasses.replace(today[n], c_type=_POINTER_TYPES.get((name, n), today[n].c_type)) for n in kept]
    return Released(name, typed, passed)


def function_name(op: Declaration) -> str:
    """Of the function that takes all of the op's arguments, without the library's prefix."""
    earlier = released(op)
    return f"{op.name}_v2" if earlier and earlier.name == op.name else op.name


def _left_out(op: Declaration, argument: Argument) -> str:
    """A dtype or a size that only absent arguments have is ignored, so any value will do for it."""
    if argument.c_type.endswith("*"):
        return "NULL"
    if argument.role == "dtype":
        return f"OPSPEC_{op.dtypes[argument.subject].formats[0].name.upper()}"
    if argument.role in ("size", "axis"):
        return "1"
    default = op.signature.parameters[argument.subject].default
    return str(int(default) if argument.role == "flag" else default)
