"""Fused attention for training, on whole score matrices. It has a bias, and no dropout or packed layout."""

from dataclasses import dataclass

import numpy as np

from tests.rig.kernels.sums import log_softmax, softmax_gradient
from tests.rig.signatures import kernel

_SETTINGS = "- double -double int int int text - int"
# The axes of each layout as those of BNSD, once H is split into N and D.
_ORDERS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}
_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL = 2, 3


@dataclass
class Attention:
    query: np.ndarray
    bias: np.ndarray | None
    mask: np.ndarray | None
    scale: float
    before: int
    after: int
    heads: int
    layout: str
    mode: int

    def by_head(self, x):
        """As BNSD, with a shared key or value head repeated."""
        if x.ndim == 3:
            x = x.reshape(*x.shape[:2], -1, self.query.shape[-1] // self.heads)
        x = x.transpose(_ORDERS[self.layout])
        return x.repeat(self.heads // x.shape[1], 1)

    def in_layout(self, x, like=None):
        """With `like`, the repeats of a shared head are added up."""
        if like is not None:
            x = x.reshape(len(x), -1, x.size // like.size, *x.shape[2:]).sum(2)
        return x.transpose(np.argsort(_ORDERS[self.layout]))

    def scores(self, key):
        scores = self.by_head(self.query) @ self.by_head(key).swapaxes(2, 3)
        scores = (scores if self.bias is None else scores + self.bias) * self.scale
        if self.mask is None:
            return scores
        queries, keys = scores.shape[2:]
        ahead = np.arange(keys) - np.arange(queries)[:, None]
        if self.mode in (_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL):
            hidden = ahead > (keys - queries if self.mode == _RIGHT_DOWN_CAUSAL else 0)
        else:
            hidden = (self.mask != 0) | (ahead > self.after) | (-ahead > self.before)
        return np.where(hidden, -np.inf, scores)


@kernel("FlashAttentionScore", f"tensor tensor tensor tensor - - tensor {_SETTINGS} out out - out")
def attend(query, key, value, *settings):
    call = Attention(query, *settings)
    if call.layout not in _ORDERS:
        return None
    scores = call.scores(key)
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return peak, total, call.in_layout(weights / total @ call.by_head(value))


@kernel("FlashAttentionScoreGrad", f"tensor tensor tensor tensor tensor - - tensor - - - - {_SETTINGS} out out out -")
def attention_gradient(query, key, value, dy, *settings):
    call = Attention(query, *settings)
    if call.layout not in _ORDERS:
        return None
    weights, dy = np.exp(log_softmax(call.scores(key), -1)), call.by_head(dy)
    d_scores = softmax_gradient(dy @ call.by_head(value).swapaxes(2, 3), weights, -1) * call.scale
    d_key, d_value = d_scores.swapaxes(2, 3) @ call.by_head(query), weights.swapaxes(2, 3) @ dy
    return call.in_layout(d_scores @ call.by_head(key)), call.in_layout(d_key, key), call.in_layout(d_value, value)
