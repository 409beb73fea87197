"""Gathers a snapshot while the first batches pass, and writes it."""

import atexit
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from bench_functions.trees import leaves_of
from checker.analysis.snapshots import COMPUTED_TENSORS, FORMAT, VERSION, read_snapshot
from checker.errors import InputError, OptionError, OutputError
from checker.frameworks import framework_of
from checker.frameworks.base import Framework
from checker.frameworks.statistics import of_array
from checker.reports.folder import write_json
from checker.training.hooks import Hook
from checker.training.ranks import rank_and_size, taking_turns
from checker.training.snapshot import environment
from checker.training.snapshot.randomness import RandomCalls
from checker.training.snapshot.secrets import Censor, is_secret, url_tail
from checker.training.snapshot.settings import flatten, read_settings
from checker.training.snapshot.shell import of_arguments
from checker.training.snapshot.source import Setting, Source, numbered

PathLike = str | os.PathLike[str]

MAX_RANKS = 16  # by default; they take turns at the file
_OWN_PATH = "(this snapshot)"  # differs between any two runs

_EPSILON = re.compile(r"(\w*(norm|variance|rms|ln)_)?eps(ilon)?")  # one setting, whatever the library calls it
_LAYER_SETTING = re.compile(r"p|\w+_eps(ilon)?|(\w+_)?drop(out)?(_(p|prob|probability|rate))?")
_MINDSPORE_OPTIMIZER = ("learning_rate", "beta1", "beta2", "eps", "momentum", "weight_decay", "loss_scale")
_MINDSPORE_VARIANTS = ("nesterov", "use_nesterov", "dampening", "use_amsgrad")


def snapshot(
    path: PathLike,
    model: Any = None,
    optimizer: Any = None,
    *,
    files: PathLike | Iterable[PathLike] = (),
    hyperparameters: Any = None,
    batches: int = 3,
    ranks: Iterable[int] | None = None,
) -> "Snapshot":
    """Starts a snapshot of this run at `path`. See docs/guides/configuration.md.

    `files` are launch scripts and YAML or JSON files, and `hyperparameters` is a dict, Namespace or dataclass.
    It is complete once the model has seen `batches` batches, or at `close()` or exit.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"snapshot takes the file to write first, not a {type(path).__name__}")
    if not isinstance(batches, int) or batches < 1:
        raise OptionError(f"batches must be 1 or more, not {batches!r}")
    path = Path(path).absolute()
    arguments = [_OWN_PATH if os.path.abspath(word) == str(path) else word for word in sys.argv[1:]]
    sources = {"command line": of_arguments(arguments)}
    for file in map(Path, [files] if isinstance(files, str | os.PathLike) else files):
        sources[f"{file.name} #{len(sources)}" if file.name in sources else file.name] = read_settings(file)
    if hyperparameters is not None:
        sources["hyperparameters"] = flatten(hyperparameters)
    if model is not None:
        framework_of(model)
    taken = Snapshot(path, sources, batches, None if ranks is None else set(ranks))
    return taken if model is None else taken.watch(model, optimizer)


class Snapshot:
    def __init__(self, path: Path, sources: dict[str, Source], batches: int, ranks: set[int] | None) -> None:
        self.path, self._sources, self._batches = path, sources, batches
        self._ranks, self._place = ranks, (0, 1)
        self._chunks: list[Any] = []
        self._optimizer: Any = None
        self._framework: Framework | None = None
        self._seen = 0
        self._set_up: dict[str, Any] = {}
        self._inputs: dict[str, Any] = {}
        self._process = os.getpid()
        self._hooks: ExitStack | None = ExitStack()
        self._random = RandomCalls()
        self._hooks.callback(self._random.stop)
        try:
            self._write()  # something is there even if the job is killed
        except BaseException:
            self._random.stop()
            raise
        atexit.register(self.close)

    def watch(self, model: Any, optimizer: Any = None) -> "Snapshot":
        """For a snapshot that was started before the model was built."""
        if self._hooks is None or self._chunks:
            raise OptionError("this snapshot is closed or has a model already")
        self._framework = framework_of(model)
        self._chunks, self._optimizer = list(model) if isinstance(model, list | tuple) else [model], optimizer
        self._random.follow_frameworks()
        first = {"prepend": True} if self._framework.name == "pytorch" else {}  # before FSDP gathers some weights
        hook = Hook(self._on_batch, self._framework)
        self._hooks.callback(self._chunks[0].register_forward_pre_hook(hook, with_kwargs=True, **first).remove)
        return self

    def add(self, **tensors: Any) -> None:
        """Adds tensors that the model is not called with, such as labels, to the batch that comes next."""
        if self._hooks and self._framework and self._seen < self._batches:
            for name, value in tensors.items():
                for index, tensor in enumerate(leaves_of(self._framework.tensor_type, _ordered(value))):
                    self._inputs[f"batch {self._seen}: {name}{f'.{index}' if index else ''}"] = self._describe(tensor)

    def close(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks and self._process == os.getpid():
            atexit.unregister(self.close)
            hooks.close()
            self._write()

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_batch(self, args: tuple, kwargs: dict) -> None:
        if self._seen == self._batches or not self._is_chosen():
            self.close()
            return
        self._set_up = self._set_up or self._describe_set_up()  # by now checkpoints are loaded and switches are set
        self.add(**{f"argument {index}": value for index, value in enumerate(args)}, **kwargs)
        self._seen += 1
        if self._seen in (1, self._batches):
            self._write()

    def _describe(self, tensor: Any) -> dict[str, Any]:
        framework = self._framework
        assert framework
        with framework.quietly():
            is_readable = framework.fetch([framework.summarise(tensor)])[0].count
            array = framework.to_numpy(tensor) if is_readable else np.empty(0)
        # Widened, so that the same values under another dtype have the same digest.
        wide = np.int64 if array.dtype.kind in "biu" else np.promote_types(array.dtype, np.float32)
        digest = hashlib.sha256(np.ascontiguousarray(array, wide).data).hexdigest()[:16]
        found = of_array(array if array.dtype.kind in "fc" else array.astype(np.float64))
        shape = {"shape": list(array.shape), "dtype": framework.dtype_name(tensor)}
        return shape | {"digest": digest, "mean": found.mean or 0.0, "norm": found.norm or 0.0}

    def _describe_set_up(self) -> dict[str, Any]:
        weights, sources = {}, dict(self._sources)
        layers: dict[str, str] = {}
        for index, chunk in enumerate(self._chunks):
            assert self._framework
            prefix = f"{index}:" if len(self._chunks) > 1 else ""
            buffers = chunk.named_buffers() if hasattr(chunk, "named_buffers") else ()
            for name, tensor in (*self._framework.named_parameters(chunk), *buffers):
                if not name.endswith("num_batches_tracked"):  # MindSpore has no such counter
                    weights[prefix + name] = self._describe(tensor)
            for name, module in self._framework.named_modules(chunk):
                layers |= {f"{prefix}{name}.{key}": value for key, value in _layer_settings(module).items()}
                for attribute in COMPUTED_TENSORS:
                    key, tensor = prefix + f"{name}.{attribute}".lstrip("."), vars(module).get(attribute)
                    if key not in weights and isinstance(tensor, self._framework.tensor_type):
                        weights[key] = self._describe(tensor)
        if self._optimizer is not None:
            sources["optimizer"] = _optimizer_settings(self._optimizer)
        censor = Censor(setting for source in sources.values() for setting in (*source.named, *source.further))

        def censored(settings: list[Setting]) -> dict[str, str]:
            return {
                censor.name(name): censor.value(name, value)
                for name, value in settings
                if value != _OWN_PATH and os.path.abspath(value) != str(self.path)
            }

        return {
            "environment": environment.variables(censor),
            "packages": environment.packages(),
            "switches": dict(flatten(environment.switches(self._framework.name if self._framework else None)).named),
            "hyperparameters": {censor.name(name): censored(source.named) for name, source in sources.items()},
            "further": {censor.name(name): censored(_further(source)) for name, source in sources.items()},
            "layers": layers,
            "weights": weights,
        }

    def _is_chosen(self) -> bool:
        self._place = max(self._place, rank_and_size(), key=lambda place: place[1])  # at exit the group may be gone
        rank, size = self._place
        evenly_spread = {index * (size - 1) // (MAX_RANKS - 1) for index in range(MAX_RANKS)}
        return rank in (self._ranks or evenly_spread)

    def _write(self) -> None:
        """Each rank puts its part into the one file."""
        if not self._is_chosen():
            return
        (rank, size), set_up = self._place, self._set_up or self._describe_set_up()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with taking_turns(self.path) if size > 1 else nullcontext():
                earlier = read_snapshot(self.path) if self.path.exists() and self.path.stat().st_size else None
                ranks = earlier.model_dump()["ranks"] if earlier and earlier.world_size == size else {}
                ranks[rank] = set_up | {"batches": self._inputs, "random": self._random.records()}
                write_json(self.path, {"format": FORMAT, "version": VERSION, "world_size": size, "ranks": ranks})
        except (InputError, OSError) as error:
            raise OutputError(f"cannot write the snapshot over {self.path}: {error}") from error


def _ordered(value: Any) -> Any:
    return [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value


def _further(source: Source) -> list[Setting]:
    tails = Source()
    for name, value in (*source.named, *source.further):
        if not is_secret(name, value):
            tails.continues(name, url_tail(value))
    return numbered(source.further + tails.further)


def _layer_settings(module: Any) -> dict[str, str]:
    numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
    settings = {name: value for name, value in numbers.items() if _LAYER_SETTING.fullmatch(name)}
    if epsilon := min(filter(_EPSILON.fullmatch, numbers), key=len, default=None):
        settings.pop(epsilon, None)
        settings["eps"] = numbers[epsilon]
    if "Dropout" in type(module).__name__ or "BatchNorm" in type(module).__name__:
        settings["training"] = module.training
    return {name: str(value) for name, value in settings.items()}


def _optimizer_settings(optimizer: Any) -> Source:
    found: dict[str, Any] = {"class": type(optimizer).__name__}
    groups = getattr(optimizer, "param_groups", None)
    if groups is None:
        groups = [{name: getattr(optimizer, name) for name in _MINDSPORE_OPTIMIZER if hasattr(optimizer, name)}]
    for index, group in enumerate(groups):
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        if "betas" in settings:
            settings["beta1"], settings["beta2"] = settings.pop("betas")
        found |= {f"group{index}": settings} if index else settings
    source = flatten({"optimizer": found})
    variants = [name for name in _MINDSPORE_VARIANTS if name in vars(optimizer) and name not in found]
    source.further += [(f"optimizer.{name.removeprefix('use_')}", str(vars(optimizer)[name])) for name in variants]
    return source
