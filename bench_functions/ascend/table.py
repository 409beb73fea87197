"""All of this package's rows. It stands apart so that a MindSpore run imports only the modules that it needs."""

from bench_functions.api import Table
from bench_functions.ascend import (
    accumulation,
    caches,
    delta_rule,
    gating,
    grouped_products,
    indexer,
    microscaling,
    optimizers,
    paged_attention,
    products,
    quantisers,
    rotation,
    routing,
    sparse_attention,
)

_TRAINING = (accumulation, indexer, optimizers, routing, sparse_attention)
_SERVING = (caches, delta_rule, gating, paged_attention, rotation)
_QUANTISED = (grouped_products, microscaling, products, quantisers)
TABLE: Table = {name: row for module in (*_TRAINING, *_SERVING, *_QUANTISED) for name, row in module.TABLE.items()}
