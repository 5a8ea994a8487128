"""Loads a layer's latent attention."""

from dataclasses import replace

from everyflop.kernels.elementwise.layer_norm import LayerNorm
from everyflop.kernels.elementwise.norm import Norm
from everyflop.layers.latent import Latent
from everyflop.layers.linear import Linear
from everyflop.layers.sparse_latent import SparseLatent
from everyflop.models.layer_specs import LatentSpec
from everyflop.models.linears import LinearSpec, indexer_linears, latent_linears
from everyflop.models.loading.modules import ModuleLoader
from everyflop.models.loading.quantized.reading import read_cache_scales

# The norms inside the block do not follow the config's epsilon.
INNER_NORM_EPS = 1e-6


def load_latent(loader: ModuleLoader, layer_name: str, spec: LatentSpec, norm: Norm) -> Latent:
    name = f"{layer_name}.self_attn"
    compress, *expand_queries, expand_latent, output = latent_linears(spec, loader.spec.hidden_size, layer_name)

    def inner_norm(part: str, width: int) -> Norm:
        return Norm(loader.tensor(f"{name}.{part}_a_layernorm.weight", width), INNER_NORM_EPS)

    # The keys' rows are summed over, across the scales that a quantised matrix has for them, so it is widened.
    matrix = loader.matrix(*expand_latent.parts[0], expand_latent.columns).dequantized().to(loader.dtype).contiguous()
    latent = Latent(
        norm=norm,
        compress=loader.linear(compress) if spec.query_rank or not spec.biased else _half_biased(loader, compress),
        query_norm=inner_norm("q", spec.query_rank) if spec.query_rank else None,
        expand_queries=loader.linear(expand_queries[0]) if expand_queries else None,
        latent_norm=inner_norm("kv", spec.latent_rank),
        expand_latent=loader.linear(expand_latent, loader.dense(matrix)),
        head_matrices=matrix.view(spec.heads, -1, spec.latent_rank),
        plain_dim=spec.plain_dim,
        output=loader.linear(output),
        scale=spec.scale,
        rotations=loader.rotations(spec.rope),
        interleaved=spec.interleaved,
        cache_scales=read_cache_scales(loader.checkpoint, name),
    )
    if spec.indexer is None:
        return latent
    queries, key, weights = indexer_linears(spec, loader.spec.hidden_size, layer_name)
    weight, bias = (loader.tensor(f"{name}.indexer.k_norm.{part}", key.rows) for part in ("weight", "bias"))
    return SparseLatent(
        **vars(latent),
        index_queries=loader.linear(queries),
        index_key=loader.linear(key),
        index_weights=loader.unrounded(weights),
        index_norm=LayerNorm(weight, bias, INNER_NORM_EPS),
        kept=spec.indexer.kept,
    )


def _half_biased(loader: ModuleLoader, linear_spec: LinearSpec) -> Linear:
    """Queries that are not compressed never have a bias, though the entries beside them do."""
    module, rows = linear_spec.parts[1]
    stored = loader.tensor(f"{module}.bias", rows)
    bias = stored.new_zeros(linear_spec.rows)
    bias[-rows:] = stored
    return replace(loader.linear(linear_spec._replace(biased=False)), bias=bias)
