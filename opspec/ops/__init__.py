"""The op library."""

from opspec.ops.dispatch.probability import dispatch_probability
from opspec.ops.fp8.blocks import block_dequant, fused_stack_quant, fused_stack_transpose_quant
from opspec.ops.fp8.groups import group_dequant, group_quant, swiglu_quant
from opspec.ops.kv_quality.attention import attention_logits, compare_attention, softmax, value_aggregation
from opspec.ops.mamba.conv import causal_conv1d
from opspec.ops.mamba.conv_step import causal_conv1d_step
from opspec.ops.mamba.deferred import ssd_deferred_step, ssd_flush
from opspec.ops.mamba.norm import gated_rms_norm
from opspec.ops.mamba.selective import selective_scan, selective_step
from opspec.ops.mamba.ssd import ssd_scan
from opspec.ops.mamba.ssd_prefill import ssd_prefill
from opspec.ops.mamba.ssd_step import ssd_step
from opspec.ops.moved import keep_former_modules
from opspec.ops.token_merging.cosine import cosine_similarity
from opspec.ops.token_merging.entropy import attention_entropy
from opspec.ops.token_merging.gumbel import gumbel_logits, gumbel_softmax
from opspec.ops.token_merging.linkage import average_linkage
from opspec.ops.token_merging.merge import saliency_merge
from opspec.ops.token_merging.pipeline import quickmerge

keep_former_modules()

__all__ = [
    "attention_entropy",
    "attention_logits",
    "average_linkage",
    "block_dequant",
    "causal_conv1d",
    "causal_conv1d_step",
    "compare_attention",
    "cosine_similarity",
    "dispatch_probability",
    "fused_stack_quant",
    "fused_stack_transpose_quant",
    "gated_rms_norm",
    "group_dequant",
    "group_quant",
    "gumbel_logits",
    "gumbel_softmax",
    "quickmerge",
    "saliency_merge",
    "selective_scan",
    "selective_step",
    "softmax",
    "ssd_deferred_step",
    "ssd_flush",
    "ssd_prefill",
    "ssd_scan",
    "ssd_step",
    "swiglu_quant",
    "value_aggregation",
]
