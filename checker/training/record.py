"""`checker.record`: dumps the steps of a training process in msprobe's format."""

import math
import os
import shutil
import warnings
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from checker.dump.model import Call
from checker.dump.names import catalogued
from checker.dump.writer import DumpWriter
from checker.errors import OptionError, OutputError
from checker.frameworks import framework_of, imported, named
from checker.frameworks.base import Framework
from checker.options import Options
from checker.plan.merging import selector
from checker.records import Run
from checker.reports.folder import output_errors
from checker.training.loop import loop_of
from checker.training.loop.steps import Steps, caller_ends_steps
from checker.training.recorder.interceptors import interceptor_of
from checker.training.recorder.keepers import Keeper
from checker.training.recorder.overflowing import OverflowKeeper, Quota
from checker.training.recorder.tracer import StepTracer

TASKS = ("statistics", "tensor", "md5", "overflow_check")
LEVELS = ("L0", "L1", "mix")
CHECK_SETTINGS = ("standard", "references", "workers", "max_memory", "strict", "min_coverage", "baseline")


class Recording:
    """Records what runs inside its `with` block, into `path/step{N}/rank{K}/`.

    path: the dump's folder. What it already holds is kept.
    model: a model or a list of models. It names the modules, and tells which framework is in use.
    task: `statistics`; `tensor`; `md5`, which adds checksums to the statistics, for runs that should be identical; or
        `overflow_check`, which keeps only the first `overflow_nums` calls that overflow.
    level: `L1` for APIs, `L0` for modules, or `mix` for both, the default with a model.
    step: the number of the first step. By default the first that the folder does not hold.
    steps, ranks: record only these. With `steps` and no `step`, the optimizer's update ends a step if nobody calls
        `step()`.
    include, exclude: globs on a call's name or its API, as for `apicheck run`.
    functions: import paths of further PyTorch functions to record, such as Triton kernels. Each is `Custom.{name}`.
    keep_compiled: leave MindSpore's `jit` functions and GRAPH_MODE compiled. Each is then one call, and not judged.
    check: judge the calls while they run, keep only the failures, and write the reports to `path/results/`.
    max_held: with `check`, the GiB of host memory for tensors that wait for their gradients.
    settings: with `check`, options of `checker.check` such as `standard` and `workers`.
    """

    _current: "Recording | None" = None

    def __init__(
        self,
        path: str | os.PathLike,
        model: Any = None,
        *,
        task: str | None = None,
        level: str | None = None,
        step: int | None = None,
        steps: Container[int] | int | None = None,
        ranks: Container[int] | int | None = None,
        include: Iterable[str] | str = (),
        exclude: Iterable[str] | str = (),
        functions: Iterable[str] | str = (),
        overflow_nums: int = 1,
        framework: str | None = None,
        keep_compiled: bool = False,
        check: bool = False,
        max_held: float | None = None,
        **settings: Any,
    ) -> None:
        self.path = Path(path).absolute()
        self.dumps: list[Path] = []  # each dump.json that has been written
        self.run: Run | None = None  # with `check`, the verdicts once the block has ended
        self._framework = _choose_framework(model, framework)
        self._instrument = interceptor_of(self._framework)
        self._instrument.keeps_compiled = keep_compiled
        self._instrument.functions = [functions] if isinstance(functions, str) else list(functions)
        self._models = model
        self._task = task = task or ("tensor" if check else "statistics")
        self._instrument.is_for_replay = task == "statistics"
        self._level = level or ("L1" if model is None or check or task == "overflow_check" else "mix")
        self._step = step or 0
        self._fixed_numbers = step is not None or steps is not None
        self._steps, self._ranks = _numbers("steps", steps), _numbers("ranks", ranks)
        self._selector = selector(Options(include=include, exclude=exclude))  # type: ignore[arg-type]
        self._tracer: StepTracer | None = None
        self._undo = ExitStack()
        self._first_step = self._step
        self._follows_optimizer = steps is not None and step is None
        self._updates: Steps | None = None  # while the optimizer ends the steps
        unknown = [name for name in settings if not check or name not in CHECK_SETTINGS]
        for valid, expected in (
            (task in TASKS, f"task must be one of {', '.join(TASKS)}, not {task!r}"),
            (self._level in LEVELS, f"level must be one of {', '.join(LEVELS)}, not {level!r}"),
            (self._level == "L1" or model is not None, f"level {level} records modules, so it needs `model`"),
            (type(self._step) is int and self._step >= 0, f"step must be a whole number from 0, not {step!r}"),
            (
                overflow_nums == -1 or (type(overflow_nums) is int and overflow_nums > 0),
                "overflow_nums must be 1 or more, or -1 for all",
            ),
            (not check or (task, self._level) == ("tensor", "L1"), "check needs the task tensor and the level L1"),
            (
                all(type(path) is str for path in self._instrument.functions),
                "functions must be import paths, such as 'my_kernels.rms_norm'",
            ),
            (not self._instrument.functions or self._framework.name == "pytorch", "functions needs PyTorch"),
            (check or max_held is None, "max_held needs check=True"),
            (not unknown, f"record has no option {', '.join(unknown)}; check=True adds {', '.join(CHECK_SETTINGS)}"),
        ):
            if not valid:
                raise OptionError(expected)
        self._quota = Quota(math.inf if overflow_nums == -1 else overflow_nums)
        self._checks = None
        if check:
            from checker.training.recorder.checking import Checks

            self._checks = Checks(self.path, self._framework.name, max_held, settings)

    def __enter__(self) -> "Recording":
        if Recording._current:
            raise OptionError("a recording is already running in this process")
        self._refuse_taken_steps()
        try:
            if self._checks:
                self._checks.start()
            self._begin_step()
            if self._follows_optimizer:
                self._updates = Steps(loop_of(self._framework), self._after_update, models=self._trained_models())
        except BaseException:
            self._end_step()
            self._finish_checks()
            raise
        Recording._current = self
        return self

    def step(self) -> None:
        """Ends one step and begins the next."""
        if Recording._current is not self:
            raise OptionError("`step` must be called inside the recording's `with` block")
        # A caller that could not be foreseen, such as a trainer's callback, takes over from the optimizer.
        ended = self._stop_following()
        if ended > 1:
            warnings.warn(f"{ended} updates have each ended a step; from here on only step() does", stacklevel=2)
        if not ended:
            self._end_step()
            self._begin_step()

    def __exit__(self, kind: type | None, *_: object) -> None:
        if Recording._current is not self:  # a forked child
            return
        self._close(is_raising=kind is not None)
        if not self.dumps and kind is None and self._is_selected_rank():
            warnings.warn(f"nothing was recorded: {self._why_nothing()}", stacklevel=2)

    def _trained_models(self) -> Sequence[Any]:
        """Those whose optimizers end the steps."""
        if self._models is None:
            return ()
        return self._models if isinstance(self._models, (list, tuple)) else [self._models]

    def _after_update(self) -> bool:
        """Returns whether the step that begins is recorded."""
        if self._updates and self._updates.count == 1 and caller_ends_steps(self):
            self._stop_following()
            return False
        self._end_step()
        self._begin_step()
        return self._tracer is not None

    def _stop_following(self) -> int:
        """Returns how many steps the optimizer has ended."""
        updates, self._updates = self._updates, None
        if updates is None:
            return 0
        updates.close()
        return updates.count

    def _close(self, is_raising: bool) -> None:
        Recording._current = None
        is_leftover = self._updates is not None and self._updates.is_between_steps and not is_raising
        self._stop_following()
        try:
            self._end_step()
            if is_leftover:
                self._drop_leftover()
        finally:
            self._finish_checks()

    def _drop_leftover(self) -> None:
        """The logging and saving that follow the last update are no step of their own, unless they hold a finding."""
        self._step -= 1
        folder = self._folder()
        if folder / "dump.json" not in self.dumps or self._task == "overflow_check":
            return
        if self._checks:
            if folder.parent.name in self._checks.failures:
                return
            self._checks.rows.pop(folder.parent.name, None)
        shutil.rmtree(self.dumps.pop().parent)
        with suppress(OSError):  # it holds another rank's
            folder.parent.rmdir()

    def _why_nothing(self) -> str:
        reached = range(self._first_step, self._step)
        if not self._is_selected_rank():
            return "no process has one of the selected ranks"
        if self._steps is None or any(number in self._steps for number in reached):
            return f"no selected {self._framework.name} call ran"
        if len(reached) > 1:
            return f"only steps {reached[0]} to {reached[-1]} ran, and none of them is selected"
        end = "the optimizer's update" if self._follows_optimizer else "a call of step()"
        return f"only step {self._first_step} ran, which is not selected; a step ends with {end}"

    def _finish_checks(self) -> None:
        if self._checks:
            alone = self._framework.rank() is None and not self._rank()
            self.run = self._checks.finish(self.path / "results" / ("" if alone else f"rank{self._rank()}"))

    def _rank(self) -> int:
        rank = self._framework.rank()
        # Launchers set these before the process group exists.
        return int(os.environ.get("RANK") or os.environ.get("RANK_ID") or 0) if rank is None else rank

    def _is_selected_rank(self) -> bool:
        return self._ranks is None or self._rank() in self._ranks

    def _folder(self) -> Path:
        return self.path / f"step{self._step}" / f"rank{self._rank()}"

    def _begin_step(self) -> None:
        is_selected = (self._steps is None or self._step in self._steps) and self._is_selected_rank()
        if not is_selected or not self._quota.left:
            return
        keeper = self._keeper()
        self._tracer = StepTracer(self._instrument, keeper, self._level, list(self._modules()))
        with ExitStack() as undo:
            undo.callback(keeper.close)
            undo.callback(self._tracer.close)
            undo.enter_context(self._instrument.installed(self._tracer))
            self._undo = undo.pop_all()

    def _keeper(self) -> Keeper:
        common = (self._instrument, self._open_dump, self._selects)
        if self._checks:
            return self._checks.keeper(*common)
        if self._task == "overflow_check":
            return OverflowKeeper(self._quota, *common)
        return Keeper(*common, tensors=self._task == "tensor", checksums=self._task == "md5")

    def _end_step(self) -> None:
        self._tracer = None
        try:
            self._undo.close()
        finally:
            self._step += 1

    def _selects(self, api: str, number: int) -> bool:
        return self._selector("", Call(f"{api}.{number}", catalogued(api)))

    def _modules(self) -> Iterator[tuple[Any, str]]:
        if self._models is None:
            return
        several = isinstance(self._models, (list, tuple))
        for index, model in enumerate(self._models if several else [self._models]):
            for path, module in self._framework.named_modules(model):
                parts = (self._instrument.module_prefix, str(index) if several else "", path, type(module).__name__)
                yield module, ".".join(part for part in parts if part)

    def _refuse_taken_steps(self) -> None:
        """Before the training starts, not hours into it."""
        with output_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        if not self._fixed_numbers:
            return
        for folder in self.path.glob(f"step*/rank{self._rank()}"):
            number = folder.parent.name.removeprefix("step")
            if number.isdecimal() and int(number) >= self._step and int(number) in (self._steps or (self._step,)):
                raise _taken(folder)

    def _open_dump(self) -> DumpWriter:
        while True:
            folder = self._folder()
            try:
                folder.mkdir(parents=True)
                task = "statistics" if self._task == "md5" else self._task  # as msprobe writes it
                writer = DumpWriter(folder, self._framework.name, task, self._level)
            except FileExistsError:
                if self._fixed_numbers:
                    raise _taken(folder) from None
                self._step += 1
            except OSError as error:
                raise OutputError(f"cannot write {folder}: {error.strerror}") from error
            else:
                self.dumps.append(folder / "dump.json")
                return writer

    @classmethod
    def _leave_to_parent(cls) -> None:
        """A data loader's forked worker inherits the hooks."""
        if cls._current and cls._current._tracer:
            cls._current._tracer.deactivate()
        if cls._current:
            cls._current._stop_following()
        cls._current = None


record = Recording
os.register_at_fork(after_in_child=Recording._leave_to_parent)


def _taken(folder: Path) -> OutputError:
    return OutputError(f"{folder} holds an earlier dump; record into another folder")


def _numbers(name: str, value: Any) -> Container[int] | None:
    if value is None or isinstance(value, range):
        return value
    numbers = list(value) if isinstance(value, Iterable) else [value]
    if not numbers or not all(type(number) is int and number >= 0 for number in numbers):
        raise OptionError(f"{name} must be a whole number from 0, or a list or range of them, not {value!r}")
    return frozenset(numbers)


def _choose_framework(model: Any, name: str | None) -> Framework:
    if model is not None:
        framework = named(name) if name else framework_of(model)
        for item in model if isinstance(model, (list, tuple)) else [model]:
            if not framework.is_module(item):
                raise OptionError(
                    f"model must be a {framework.name} model or a list of them, not {type(item).__name__}"
                )
        return framework
    if name:
        return named(name)
    candidates = [framework.name for framework in imported()]
    if candidates not in (["pytorch"], ["mindspore"], ["mindtorch", "mindspore"]):
        found = f"{' and '.join(candidates)} are imported" if candidates else "none is imported"
        raise OptionError(f"cannot tell which framework to record, since {found}; pass `model` or `framework`")
    return named(candidates[0])
