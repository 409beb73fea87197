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
from checker.training.monitor.alerts import Alert, Watch
from checker.training.monitor.config import Config, parse, read_keys
from checker.training.monitor.job import TrainingJob
from checker.training.monitor.measurements import Measurements
from checker.training.monitor.output import Output
from checker.training.ranks import rank_and_size

SHARDED_POLL_STEPS = 10  # ranks that share parameters must switch together, which costs a broadcast

_log = logging.getLogger("apicheck")


class Monitor:
    """Records statistics of a model and its optimizer at every step, and alerts on NaN and spikes.

    `config` is a JSON file, which is read again when it changes, or a dict; `keys` override it.
    See docs/guides/monitor.md.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        config: str | os.PathLike[str] | dict[str, Any] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        start_iteration: int = 0,
        grad_acc_steps: int = 1,
        **keys: Any,
    ) -> None:
        self._job = job = _job_of(model if isinstance(model, list | tuple) else [model], optimizer, grad_acc_steps)
        self._path = None if config is None or isinstance(config, dict) else Path(config).absolute()
        self._file_keys = read_keys(self._path) if self._path else {}
        self._last_read: dict[str, Any] | str = self._file_keys
        self._keys = (config if isinstance(config, dict) else {}) | keys
        self._config = parse(self._file_keys | self._keys)
        job.check_targets(self._config)
        self.current_step = self._first_step = start_iteration
        self._collected = 0
        self._rank, ranks = rank_and_size()
        self._watch, self._alerts = Watch(self._rank), list[Alert]()
        self._attached: Config | None = None
        self._in_transit: tuple[int, Measurements] | None = None
        out = out or os.getenv("MONITOR_OUTPUT_DIR") or "monitor_output"
        self._output = Output(Path(out).absolute(), self._rank, ranks)
        self.folder = self._output.folder
        with ExitStack() as hooks:
            hooks.callback(self._output.close)
            self._output.prepare(self._config)
            job.watch_optimizer(hooks, self._before_update, self._after_update)
            self._hooks: ExitStack | None = hooks.pop_all()
        self._is_updating = False
        self._begin_step()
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
        if self._hooks:
            self._end_step()
            self.current_step += 1
            self._reload()
            self._begin_step()

    def close(self) -> None:
        """Writes what is left, an unfinished step included, and removes the hooks. It also runs at exit."""
        hooks, self._hooks = self._hooks, None
        if hooks:
            atexit.unregister(self.close)
            with hooks:
                hooks.callback(self._job.detach)
                self._end_step()
                self._write()
            if self.current_step == self._first_step:
                _log.warning("apicheck monitor: it saw no optimizer step. A step under MindSpore's jit runs no hooks.")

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
                job.attach(wanted, local=self._is_listed(wanted))
                job.after(job.chunks[0], lambda _: self._write())  # the device is busy then, so the host has time
            self._attached = wanted
        if wanted:
            job.begin_step(wanted)
            self._collected += 1

    def _measure(self, **kinds: bool) -> None:
        with self._job.framework.quietly():
            for kind, is_wanted in kinds.items():
                if is_wanted:
                    self._job.measure(kind)

    def _before_update(self) -> None:
        self._is_updating = True
        if config := self._attached:
            self._measure(param_origin=config.param_distribution, grad_reduced=config.wg_distribution)

    def _after_update(self) -> None:
        if (config := self._attached) and self._is_updating:
            moments = config.mv_distribution
            self._measure(exp_avg=moments, exp_avg_sq=moments, param_updated=config.param_distribution)
        self._is_updating = False
        self.step()

    def _end_step(self) -> None:
        self._write()
        if self._attached and self._is_listed(self._attached):
            measured = self._job.measured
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


def _job_of(chunks: Sequence[Any], optimizer: Any, micro_batches: int) -> TrainingJob:
    framework = framework_of(chunks)
    if framework.name == "pytorch":
        from checker.training.monitor.pytorch import PyTorchJob

        return PyTorchJob(framework, chunks, optimizer, micro_batches)
    if framework.name == "mindspore":
        from checker.training.monitor.mindspore import MindSporeJob

        return MindSporeJob(framework, chunks, optimizer)
    raise OptionError("the monitor takes PyTorch and MindSpore models; MSAdapter is not supported")
