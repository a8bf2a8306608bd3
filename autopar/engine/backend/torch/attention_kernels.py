"""PyTorch's fused attention kernels, as functions of `[batch, heads, length, width]` tensors.

Inductor traces these functions, so what they ask of strides is decided at compile time.
"""

from typing import Literal

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.backends import cuda

from ...ir.types import TensorType
from .dtypes import aten, torch_dtype

KernelName = Literal["cpu", "cudnn", "flash", "efficient"]

_ALIGNMENT = 16
"""The CUDA kernels load this many bytes at once."""
_LSE_PADDING = 32
"""The memory-efficient kernel pads its log-sum-exp to a multiple of this, except on ROCm."""


def choose(
    device: torch.device, operands: list[TensorType], is_causal: bool, is_backward: bool
) -> KernelName | None:
    """The fastest kernel that takes q, k, v and perhaps an additive mask."""
    q, _, v, *mask = operands
    if device.type == "cpu":
        return "cpu" if q.shape[-1] == v.shape[-1] else None
    if device.type != "cuda" or any(x.shape[-1] * x.dtype.itemsize % _ALIGNMENT for x in (q, v)):
        return None
    # cuDNN's backward pass isn't deterministic. Any of them can use another's log-sum-exp.
    names: list[KernelName] = [] if mask else ["flash"] if is_backward else ["cudnn", "flash"]
    names.append("efficient")
    return next((name for name in names if accepts(name, device, operands, is_causal, is_backward)), None)


def accepts(
    name: KernelName, device: torch.device, operands: list[TensorType], is_causal: bool, is_backward: bool
) -> bool:
    """PyTorch's own answer, which depends on the GPU and on how PyTorch was built."""
    with FakeTensorMode(), torch.enable_grad():
        q, k, v, *mask = (torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=device) for x in operands)
        if name == "efficient":
            k, v = _for_each_head(q, k), _for_each_head(q, v)
        q.requires_grad_(is_backward)
        asked = cuda.SDPAParams(q, k, v, mask[0] if mask else None, 0.0, is_causal, q.shape[1] != k.shape[1])
        return getattr(cuda, f"can_use_{name}_attention")(asked)


def forward(
    name: KernelName,
    scale: float,
    is_causal: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp as `[batch, heads, queries]`."""
    if name == "efficient":
        k, v, mask = _for_each_head(q, k), _for_each_head(q, v), _padded_mask(q, mask)
    rows = map(_with_dense_rows, (q, k, v))
    if name == "cpu":
        op, settings = aten._scaled_dot_product_flash_attention_for_cpu, (0.0, is_causal)
        return op(*rows, *settings, attn_mask=mask, scale=scale)
    if name == "flash":
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*rows, 0.0, is_causal, scale=scale)
    else:
        op = getattr(aten, f"_scaled_dot_product_{name}_attention")
        out, lse, *_ = op(*rows, mask, True, 0.0, is_causal, scale=scale)
    return out, lse.flatten(2)[..., : q.shape[2]]


def backward(
    name: KernelName,
    scale: float,
    is_causal: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The cotangents of q, k and v."""
    if name == "cpu":
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward
        rows = map(_with_dense_rows, (d_out, q, k, v, out))
        return op(*rows, lse, 0.0, is_causal, attn_mask=mask, scale=scale)
    heads = k.shape[1]
    if name == "efficient":
        k, v, mask = _for_each_head(q, k), _for_each_head(q, v), _padded_mask(q, mask)
        lse = aten.constant_pad_nd(
            lse, [0, 0 if torch.version.hip else -q.shape[2] % _LSE_PADDING], torch.inf
        )
    # Both kernels take for granted that these two lie as their forward pass leaves its result.
    out, d_out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (out, d_out))
    q, k, v = map(_with_dense_rows, (q, k, v))
    d_q, *shared = _deterministic_backward(
        name, scale, is_causal, q, k, v, out, lse.contiguous(), d_out, mask
    )
    d_k, d_v = (x if x.shape[1] == heads else x.unflatten(1, (heads, -1)).sum(2) for x in shared)
    return d_q, d_k, d_v


def _cuda_backward(
    name: str,
    scale: float,
    is_causal: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """These kernels add atomically, so that replicas would drift apart, if PyTorch is only to warn of that."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        seeds = [q.new_empty(size, dtype=torch.uint64) for size in ((2,), ())]  # unread without dropout
        if name == "flash":
            op, lengths = aten._scaled_dot_product_flash_attention_backward, (q.shape[2], k.shape[2])
            return op(d_out, q, k, v, out, lse, None, None, *lengths, 0.0, is_causal, *seeds, scale=scale)
        op, wanted = aten._scaled_dot_product_efficient_attention_backward, [True, True, True, False]
        return op(d_out, q, k, v, mask, out, lse, *seeds, 0.0, wanted, is_causal, scale=scale)[:3]
    finally:
        torch.set_deterministic_debug_mode(mode)


_deterministic_backward = torch.library.custom_op(
    "autopar::attention_backward", _cuda_backward, mutates_args=()
)
_deterministic_backward.register_fake(_cuda_backward)


def _with_dense_rows(x: Tensor) -> Tensor:
    """`x`, or a copy if a kernel can't read it where it lies. No kernel checks all this."""
    unit = 1 if x.is_cpu else _ALIGNMENT // x.element_size()
    strides = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    is_dense = x.stride(-1) == 1 and min(x.stride(-2), *strides, x.shape[-1]) == x.shape[-1]
    is_aligned = not any(count % unit for count in (*strides, x.storage_offset()))
    return x if is_dense and is_aligned else x.clone(memory_format=torch.contiguous_format)


def _for_each_head(q: Tensor, shared: Tensor) -> Tensor:
    group = q.shape[1] // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, 1)


def _padded_mask(q: Tensor, mask: Tensor | None) -> Tensor | None:
    """The mask with aligned rows, expanded to the scores."""
    if mask is None:
        return None
    keys = mask.shape[-1]
    padded = aten.constant_pad_nd(mask, [0, -keys % _ALIGNMENT]).contiguous()
    return padded[..., :keys].expand(*q.shape[:3], keys)
