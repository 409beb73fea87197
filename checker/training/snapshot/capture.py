"""Gathers a snapshot while the first batches pass, and writes it."""

import atexit
import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from bench_functions.trees import leaves_of
from checker.analysis.snapshots import FORMAT, VERSION, read_snapshot
from checker.errors import InputError, OptionError, OutputError
from checker.frameworks import framework_of
from checker.frameworks.base import Framework
from checker.frameworks.statistics import of_array
from checker.reports.folder import write_json
from checker.training.hooks import Hook
from checker.training.ranks import rank_and_size, taking_turns
from checker.training.snapshot import environment
from checker.training.snapshot.randomness import RandomCalls
from checker.training.snapshot.secrets import Censor
from checker.training.snapshot.settings import Setting, flatten, of_arguments, read_settings

PathLike = str | os.PathLike[str]

MAX_RANKS = 16  # by default; they take turns at the file

_LAYER_SETTINGS = {"p": "p", "eps": "eps", "epsilon": "eps"}
_MINDSPORE_OPTIMIZER = ("learning_rate", "beta1", "beta2", "eps", "momentum", "weight_decay", "loss_scale")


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
    """Starts a snapshot of this run at `path`. See docs/configuration.md.

    `files` are launch scripts and YAML or JSON files, and `hyperparameters` is a dict, Namespace or dataclass.
    It is complete once the model has seen `batches` batches, or at `close()` or exit.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"snapshot takes the file to write first, not a {type(path).__name__}")
    if not isinstance(batches, int) or batches < 1:
        raise OptionError(f"batches must be 1 or more, not {batches!r}")
    sources = {"command line": list(of_arguments(sys.argv[1:]))}
    for file in map(Path, [files] if isinstance(files, str | os.PathLike) else files):
        sources[f"{file.name} #{len(sources)}" if file.name in sources else file.name] = read_settings(file)
    if hyperparameters is not None:
        sources["hyperparameters"] = flatten(hyperparameters)
    if model is not None:
        framework_of(model)
    taken = Snapshot(Path(path).absolute(), sources, batches, None if ranks is None else set(ranks))
    return taken if model is None else taken.watch(model, optimizer)


class Snapshot:
    def __init__(self, path: Path, sources: dict[str, list[Setting]], batches: int, ranks: set[int] | None) -> None:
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
                values = {
                    new: getattr(module, old, None) for old, new in _LAYER_SETTINGS.items() if old in vars(module)
                }
                if "Dropout" in type(module).__name__ or "BatchNorm" in type(module).__name__:
                    values["training"] = module.training
                layers |= {f"{prefix}{name}.{key}": str(v) for key, v in values.items() if isinstance(v, int | float)}
        if self._optimizer is not None:
            sources["optimizer"] = flatten({"optimizer": _optimizer_settings(self._optimizer)})
        censor = Censor(setting for settings in sources.values() for setting in settings)
        return {
            "environment": environment.variables(censor),
            "packages": environment.packages(),
            "switches": dict(flatten(environment.switches(self._framework.name if self._framework else None))),
            "hyperparameters": {
                censor.name(source): {
                    censor.name(name): censor.value(name, value)
                    for name, value in settings
                    if os.path.abspath(value) != str(self.path)
                }
                for source, settings in sources.items()
            },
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


def _optimizer_settings(optimizer: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"class": type(optimizer).__name__}
    groups = getattr(optimizer, "param_groups", None)
    if groups is None:
        groups = [{name: getattr(optimizer, name) for name in _MINDSPORE_OPTIMIZER if hasattr(optimizer, name)}]
    for index, group in enumerate(groups):
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        if "betas" in settings:
            settings["beta1"], settings["beta2"] = settings.pop("betas")
        found |= {f"group{index}": settings} if index else settings
    return found
