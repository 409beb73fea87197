"""These do not compute. They write zeros, since the backward pass indexes by their outputs and stale ones crash it."""

from tests.rig.signatures import kernel

kernel("EmbeddingBag", "- - - - - - - - - out out out out", lambda: (0, 0, 0, 0))
kernel("MultilabelMarginLoss", "- - - out out", lambda: (0, 0))
