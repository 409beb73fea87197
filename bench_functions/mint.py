"""`mindspore.mint`, which follows torch."""

from bench_functions.api import Table
from bench_functions.pytorch import FACTS, NN_FACTS

TABLE: Table = {
    **{f"Mint.{name}": row for name, row in (NN_FACTS | FACTS).items()},
    **{f"MintFunctional.{name}": row for name, row in NN_FACTS.items()},
}
