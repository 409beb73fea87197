"""Decides which steps are measured, and hands their rows to the files and the alerts."""

import atexit
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from checker.errors import OptionError, OutputError
from checker.frameworks import framework_of
from checker.training.loop.steps import Steps, caller_ends_steps
from checker.training.monitor.alerts import Alert, Watch
from checker.training.monitor.config import Config, parse, read_keys
from checker.training.monitor.job import TrainingJob
from checker.training.monitor.measurements import Measurements
from checker.training.monitor.output import Output, default_folder
from checker.training.patches import Patches
from checker.training.ranks import rank_and_size

SHARDED_POLL_STEPS = 10  # ranks that share parameters must switch together, which costs a broadcast

_log = logging.getLogger("apicheck")


class Monitor:
    """Records statistics of a model and its optimizer at every step, and alerts on NaN and spikes.

    `config` is a JSON file, which is read again when it changes, or a dict; `keys` override it.
    See docs/guides/monitor.md.
    optimizer: one or a list. By default it is looked for, now and when the model is first called. If there is none,
        each pass through the model is a step, unless `step()` is called.
    keep_compiled: False runs MindSpore's compiled code uncompiled in the measured steps, as is the default in
        GRAPH_MODE, so that hooks run in it.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        config: str | os.PathLike[str] | dict[str, Any] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        start_iteration: int = 0,
        grad_acc_steps: int = 1,
        keep_compiled: bool | None = None,
        **keys: Any,
    ) -> None:
        self._job = job = _job_of(model if isinstance(model, list | tuple) else [model], grad_acc_steps)
        if optimizer is None:
            job.adopt(job.loop.optimizers())
        else:
            self._adopt(optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer])
        self._opens_compiled = job.is_all_compiled if keep_compiled is None else not keep_compiled
        self._micro_batches, self._passes = grad_acc_steps, 0
        self._ends_steps = True  # without an optimizer, unless the caller does
        self._looked_while: set[bool] = set()
        self._calls = Patches()
        self._path = None if config is None or isinstance(config, dict) else Path(config).absolute()
        self._file_keys = read_keys(self._path) if self._path else {}
        self._last_read: dict[str, Any] | str = self._file_keys
        self._keys = (config if isinstance(config, dict) else {}) | keys
        self._config = parse(self._file_keys | self._keys)
        job.check_targets(self._config)
        self.current_step = self._first_step = start_iteration
        self._collected = 0
        self._has_attached = self._has_rows = False
        self._rank, ranks = rank_and_size()
        self._watch, self._alerts = Watch(self._rank), list[Alert]()
        self._attached: Config | None = None
        self._in_transit: tuple[int, Measurements] | None = None
        self._output = Output(Path(out or default_folder()).absolute(), self._rank, ranks)
        self.folder = self._output.folder
        with ExitStack() as hooks:
            hooks.callback(self._output.close)
            self._output.prepare(self._config)
            hooks.callback(job.detach)
            self._begin_step()
            if job.optimizers:
                self._follow_optimizers(hooks)
            else:
                hooks.callback(self._calls.restore)
                job.loop.before_calls(self._calls, self._before_call)
            self._hooks: ExitStack | None = hooks.pop_all()
        atexit.register(self.close)

    @property
    def alerts(self) -> list[Alert]:
        """This rank's alerts so far, the earliest first."""
        self._write()
        return self._alerts

    def configure(self, **keys: Any) -> None:
        """Changes keys between two steps. Under FSDP, call it on every rank."""
        self._use(parse(self._file_keys | self._keys | keys))
        self._keys |= keys
        if self._hooks and self._attached is None:
            self._begin_step()

    def step(self) -> None:
        """Ends a step in which the optimizer is not called. The optimizer and GradScaler end the others."""
        self._ends_steps = False
        self._next_step()

    def _next_step(self) -> None:
        if self._hooks:
            self._end_step()
            self._passes = 0
            self.current_step += 1
            self._reload()
            self._begin_step()

    def close(self) -> None:
        """Writes what is left, an unfinished step included, and removes the hooks. It also runs at exit."""
        hooks, self._hooks = self._hooks, None
        if hooks:
            atexit.unregister(self.close)
            with hooks:
                self._end_step()
                self._write()
            if why := self.why_nothing():
                _log.warning("apicheck monitor: nothing was written: %s", why)

    def why_nothing(self) -> str | None:
        """Why this rank has written no rows, if it was meant to."""
        if self._has_rows or not self._config.is_on or not self._is_listed(self._config):
            return None
        if self._config.targets and self._job.framework.rank() is not None:  # they may lie in other pipeline stages
            return None
        if not self._has_attached:
            return f"no step up to {self.current_step} is selected"
        if self._job.framework.name == "mindspore" and not self._opens_compiled:
            return "the model was not called, or only in compiled code, which runs no hooks unless keep_compiled=False"
        return "nothing that the configuration selects was computed"

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _use(self, config: Config) -> None:
        self._job.check_targets(config)
        self._output.prepare(config)
        self._config, self._collected = config, 0

    def _reload(self) -> None:
        if self._path is None or (self._job.groups and self.current_step % SHARDED_POLL_STEPS):
            return
        try:
            keys: dict[str, Any] | str = read_keys(self._path)
        except OptionError as error:
            keys = str(error)
        keys = self._job.agree(keys)
        if keys == self._last_read:
            return
        self._last_read = keys
        try:
            if isinstance(keys, str):
                raise OptionError(keys)
            self._use(parse(keys | self._keys))
            self._file_keys = keys
        except OptionError as error:  # a slip in an editor must not end a training job
            _log.warning("apicheck monitor: keeping the previous configuration: %s", error)

    def _is_listed(self, config: Config) -> bool:
        return not config.module_ranks or self._rank in config.module_ranks

    def _begin_step(self) -> None:
        config, job, since = self._config, self._job, self.current_step - self._config.start_step
        is_due = since >= 0 and since % config.step_interval == 0 and self._collected < config.collect_times
        wanted = config if config.is_on and is_due and (job.groups or self._is_listed(config)) else None
        if wanted is not self._attached:
            job.detach()
            if wanted:
                self._attach(wanted)
            self._attached = wanted
        if wanted:
            job.begin_step(wanted)
            self._collected += 1

    def _attach(self, config: Config) -> None:
        job = self._job
        job.detach()
        if self._opens_compiled:
            job.open_compiled_code()
        job.attach(config, local=self._is_listed(config))
        job.after(job.chunks[0], lambda _: self._write())  # the device is busy then, so the host has time
        self._has_attached = True

    def _adopt(self, given: Sequence[Any]) -> None:
        job = self._job
        job.adopt(given)
        if job.has_copies or not job.optimizers:  # what keeps the copies ends the step, and may not have been named
            wrappers = [one for one in job.loop.optimizers() if any(job.loop.drives(one, inner) for inner in given)]
            job.adopt([*wrappers, *given])
        if not job.optimizers:
            raise OptionError(
                f"the monitor needs an optimizer that updates the model's weights or master copies of them, and this "
                f"{type(given[0]).__name__} does not; without `optimizer` it looks for one"
            )

    def _follow_optimizers(self, hooks: ExitStack) -> None:
        self._job.watch_scaler(hooks)
        hooks.callback(Steps(self._job.loop, self._next_step, self._job.optimizers).close)

    def _before_call(self, module: Any) -> None:
        """While there is no optimizer. A trainer makes its own late, and without any a pass is a step."""
        job = self._job
        if not self._hooks or job.optimizers or id(module) not in job.paths or job.is_recomputing():
            return
        # Looking takes a while, so it is done once, and again when training follows an evaluation.
        if (is_training := job.loop.is_differentiating()) not in self._looked_while:
            self._looked_while.add(is_training)
            job.adopt(job.loop.optimizers())
        if module is job.chunks[0] or job.optimizers:
            if self._passes >= self._micro_batches:
                if self._ends_steps and self.current_step == self._first_step:
                    self._ends_steps = not caller_ends_steps(self)
                if self._ends_steps:
                    self._next_step()
            self._passes += 1
        if job.optimizers:
            self._calls.restore()
            if self._attached:
                self._attach(self._attached)
            self._follow_optimizers(self._hooks)

    def _end_step(self) -> None:
        self._write()
        if self._attached and self._is_listed(self._attached):
            measured = self._job.measured
            if self._passes and not self._job.optimizers and not self._job.groups:
                self._job.after_update(None)  # the caller's own code may have updated the weights
            with self._job.framework.quietly():
                self._job.end_backward()
                measured.start_transfer()
            self._in_transit = self.current_step, measured
            if not measured.is_asynchronous:
                self._write()

    def _write(self) -> None:
        if self._in_transit is None:
            return
        (step, measured), self._in_transit = self._in_transit, None
        if not (rows := measured.rows()):
            return
        self._has_rows = True
        alerts = self._watch.scan(step, rows, measured.config, self._job.is_loss_scaled)
        self._alerts += alerts
        if alerts:
            _log.warning("apicheck monitor: %s. See %s", alerts[0], self.folder / "alerts.csv")
        try:
            self._output.write(step, rows, measured.config)
            if alerts:
                self._output.write_alerts(alerts)
        except (OSError, OutputError) as error:  # a full disk must not end a training job
            _log.warning("apicheck monitor: cannot write step %d: %s", step, error)


def _job_of(chunks: Sequence[Any], micro_batches: int) -> TrainingJob:
    framework = framework_of(chunks)
    if framework.name == "pytorch":
        from checker.training.monitor.pytorch import PyTorchJob

        return PyTorchJob(framework, chunks, micro_batches)
    if framework.name == "mindspore":
        from checker.training.monitor.mindspore import MindSporeJob

        return MindSporeJob(framework, chunks)
    raise OptionError("the monitor takes PyTorch and MindSpore models; MSAdapter is not supported")
