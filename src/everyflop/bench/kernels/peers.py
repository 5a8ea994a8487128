"""The libraries that the kernels are measured against, behind the arguments of our own operations."""

from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from everyflop.bench.kernels.contest import Call, Contender
from everyflop.hardware.chip import Chip

FLASHINFER_WORKSPACE_BYTES = 128 << 20


def cublas_fp8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """One scale a tensor. With fast accumulation cuBLAS, like our kernel, leaves the sums in the tensor cores."""
    return torch._scaled_mm(a, b, a_scale[0, 0], b_scale[0, 0], out_dtype=torch.bfloat16, use_fast_accum=True)


def cublas_block_scaled(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Call:
    a_scale = a_scale.T.contiguous().T
    return lambda: torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal, for one query or for as many as there are keys."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return out.transpose(1, 2)


def causal_attention_peers(chip: Chip) -> list[Contender]:
    def flashinfer_prefill(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from flashinfer import single_prefill_with_kv_cache

        return single_prefill_with_kv_cache(q[0], k[0], v[0], causal=True, backend=backend)[None]

    backend = "fa3" if chip.has_wgmma else "fa2"
    peers = [Contender.of("SDPA cuDNN", "peer", lambda *qkv: sdpa(SDPBackend.CUDNN_ATTENTION, *qkv))]
    if has_flashinfer():
        peers.insert(0, Contender.of(f"FlashInfer {backend.upper()}", "peer", flashinfer_prefill))
    return peers


def has_flashinfer() -> bool:
    return find_spec("flashinfer") is not None


def flashinfer_decode(q: Tensor, key_pages: Tensor, value_pages: Tensor, page_table: Tensor, lengths: Tensor) -> Call:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    _, kv_heads, page_size, head_dim = key_pages.shape
    counts = (lengths + page_size - 1) // page_size
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0).int()])
    pages = page_table[torch.arange(page_table.shape[1], device=q.device) < counts[:, None]]
    workspace = q.new_zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    last_page_lengths = (lengths - 1) % page_size + 1
    wrapper.plan(starts, pages, last_page_lengths, q.shape[1], kv_heads, head_dim, page_size, q_data_type=q.dtype)
    return lambda: wrapper.run(q, (key_pages, value_pages))
