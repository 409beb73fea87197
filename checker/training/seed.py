"""Makes a training run repeatable."""

import os
import random
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np

from checker.errors import OptionError
from checker.frameworks import adapter_module
from checker.training.patches import Patches
from checker.training.wrapping import wrap

_KERNELS = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "CLOSE_MATMUL_K_SHIFT": "1"}
_COLLECTIVES = {
    "HCCL_DETERMINISTIC": "true",
    "LCCL_DETERMINISTIC": "1",
    "ATB_LLM_LCOC_ENABLE": "0",
    "NCCL_ALGO": "Ring",
}
_EQUALLY_GOOD = {"HCCL_DETERMINISTIC": "strict", "CUBLAS_WORKSPACE_CONFIG": ":16:8"}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")

_without_dropout = Patches()


def seed_all(
    seed: int = 1234, deterministic: bool = False, rm_dropout: bool = False, *, collectives: bool | None = None
) -> None:
    """Seeds Python, NumPy, PyTorch and MindSpore; a framework that is not yet imported is seeded when it is.

    `deterministic` asks for deterministic kernels, and `collectives`, which follows it by default, for a fixed order
    of summing across ranks. `rm_dropout` switches dropout off until a call without it.
    """
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise OptionError(f"the seed must be an integer from 0 to 2**32 - 1, not {seed!r}")
    seed = int(seed)
    random.seed(seed)
    np.random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)  # for child processes; this one has its own already
    collectives = deterministic if collectives is None else collectives
    wanted = (_KERNELS if deterministic else {}) | (_COLLECTIVES if collectives else {})
    os.environ.update({name: value for name, value in wanted.items() if os.getenv(name, "") != _EQUALLY_GOOD.get(name)})
    _without_dropout.restore()
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _OnImport)]
    for name, prepare in (("torch", _torch), ("mindspore", _mindspore), ("torch_npu", _torch_npu)):
        action = partial(prepare, seed=seed, deterministic=deterministic, rm_dropout=rm_dropout)
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, _OnImport(name, action))


class _OnImport:
    """Importing a framework that the job does not use costs seconds, and may take hold of its device."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = [finder for finder in sys.meta_path if finder is not self] if name == self._name else []
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: Any) -> None:
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_and_seed
        return spec


class _ReadsAsZero:
    """An attribute that reads as 0 on every instance, made earlier or later, and keeps the real value aside."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any = None) -> float:
        return 0.0

    def __set__(self, instance: Any, value: float) -> None:
        vars(instance)[self._name] = value


def _force(owner: Any, function: str, parameter: str, position: int, value: float) -> None:
    def forced(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return original(*args[:position], value, *args[position + 1 :], **kwargs)
        return original(*args, **{**kwargs, parameter: value})

    wrap(_without_dropout, owner, function, forced)


def _torch(torch: Any, seed: int, deterministic: bool, rm_dropout: bool) -> None:
    torch.manual_seed(seed)  # on every device
    if deterministic and torch is not adapter_module():
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if rm_dropout:
        nn = torch.nn
        for name in _DROPOUTS:
            _force(nn.functional, name, "p", 1, 0.0)
        _force(nn.functional, "scaled_dot_product_attention", "dropout_p", 4, 0.0)
        # Transformers' attention reads these and hands them to kernels that we cannot see.
        for kind, name in ((nn.Dropout, "p"), (nn.RNNBase, "dropout"), (nn.MultiheadAttention, "dropout")):
            _without_dropout.set(kind, name, _ReadsAsZero(name))


def _torch_npu(torch_npu: Any, seed: int, deterministic: bool, rm_dropout: bool) -> None:
    torch_npu.npu.manual_seed_all(seed)
    if rm_dropout:
        _force(torch_npu, "npu_fusion_attention", "keep_prob", 9, 1.0)


def _mindspore(ms: Any, seed: int, deterministic: bool, rm_dropout: bool) -> None:
    numpy_state = np.random.get_state()
    ms.set_seed(seed)  # initialisers, datasets and `ops`; it seeds NumPy too, which may be in use by now
    np.random.set_state(numpy_state)
    ms.manual_seed(seed)  # `mint`
    if deterministic and ms.get_context("deterministic") != "ON":  # it may be set only once
        ms.set_deterministic(True)
    if rm_dropout:
        for name in ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "DropoutExt", "Dropout2dExt"):
            if hasattr(ms.nn, name):
                _without_dropout.set(getattr(ms.nn, name), "construct", _unchanged)
        for owner in (ms.ops, ms.mint.nn.functional):
            for name in _DROPOUTS:
                _force(owner, name, "training", 2, False)
        _force(ms.ops, "flash_attention_score", "keep_prob", 11, 1.0)


def _unchanged(self: Any, input: Any) -> Any:
    return input
