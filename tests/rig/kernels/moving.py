"""Kernels that copy, cast, fill or pick elements."""

import numpy as np

from tests.rig.signatures import kernel


@kernel("InplaceCopy", "raw raw")
def copy(target, source):
    if target.code == source.code:  # bit for bit, signalling NaNs included
        target.store(source.stored())
    else:
        target.assign(source.values())


kernel("Cast", "raw - raw", lambda source, target: copy(target, source))
kernel("NpuFormatCast", "raw raw", lambda source, target: copy(target, source))
kernel("InplaceZero", "out", lambda: 0)
kernel("InplaceOne", "out", lambda: 1)
kernel("InplaceFillScalar", "out scalar", lambda value: value)
kernel("InplaceFillTensor", "out tensor", lambda value: value)
kernel("Arange", "scalar scalar scalar out", np.arange)
kernel("Cat", "tensors int out", lambda parts, axis: np.concatenate([x for x in parts if x.size] or parts, axis))
kernel("Stack", "tensors int out", np.stack)
kernel("Repeat", "tensor array out", np.tile)
kernel("Permute", "tensor array out", np.transpose)
kernel("Triu", "tensor int out", np.triu)
kernel("Tril", "tensor int out", np.tril)
kernel("SWhere", "tensor tensor tensor out", np.where)
kernel("Embedding", "tensor tensor out", lambda table, indices: table[indices])
kernel("Nonzero", "tensor resized", np.argwhere)


@kernel("MaskedSelect", "tensor tensor resized")
def masked_select(x, mask):
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask.astype(bool)]


@kernel("EmbeddingDenseBackward", "tensor tensor int int bool out")
def embedding_gradient(dy, indices, rows, padding, by_frequency):
    indices, table = indices.reshape(-1), np.zeros((rows, dy.shape[-1]))
    np.add.at(table, indices, dy.reshape(-1, dy.shape[-1]))
    table[np.arange(rows) == padding] = 0
    return table / np.bincount(indices, minlength=rows).clip(1)[:, None] if by_frequency else table
