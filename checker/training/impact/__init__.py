"""`checker.impact`: which APIs change a training step when they run on the bench, and by how much."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from checker.errors import OptionError
from checker.frameworks import framework_of
from checker.records import Run
from checker.reports.folder import results_folder
from checker.training.impact.report import Effect, write_report
from checker.training.impact.suspects import as_globs, flagged_by
from checker.training.substitution import as_list, prepare_bench, refuse_adapter

DEFAULT_FOLDER = "apicheck-impact"


def impact(
    step: Callable[[], Any],
    model: Any,
    suspects: Run | str | os.PathLike | Iterable[str] | None = None,
    *,
    optimizer: Any = None,
    module: Any = None,
    tolerance: float | None = None,
    references: Iterable[str | os.PathLike] | str | os.PathLike = (),
    out: str | os.PathLike = DEFAULT_FOLDER,
) -> list[Effect]:
    """Runs the step as it is, and then with each suspect on the bench. Prints and writes the effects, largest first.

    step: runs one fixed batch. It returns the loss and leaves the gradients on the model (PyTorch), or returns the loss
        and the gradients (MindSpore). It may also update the weights. All state is put back after each run.
    model: a model or a list of models.
    suspects: a results folder, a run, or globs. With none, it searches for the fewest APIs that change the step.
    optimizer: makes the update after a step that has made none.
    module: substitute only inside it, as for `checker.substitute`.
    tolerance: the relative change that counts as rounding. By default it is measured in one more run.
    """
    refuse_adapter([framework := framework_of(model)])
    models, modules = as_list(model), [] if module is None else as_list(module)
    if not callable(step) or not all(map(framework.is_module, models)):
        raise OptionError("impact takes the function that runs one step, and then the model")
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and tolerance > 0):
        raise OptionError(f"tolerance must be a number above 0, not {tolerance!r}")
    flagged = flagged_by(suspects)
    named = [] if flagged is not None or suspects is None else as_globs(suspects)
    prepare_bench(named or ["*"], as_list(references), [framework])
    from checker.training.impact.experiment import Experiment
    from checker.training.impact.runs import Stepper

    globs = named or [glob.escape(api) for api in flagged or ()]
    module_globs = [one for one in modules if isinstance(one, str)]
    rank = framework.rank()
    with results_folder(Path(out, "" if rank is None else f"rank{rank}"), "impact") as (folder, timestamp):
        stepper = Stepper(step, framework, models, optimizer, modules)
        experiment = Experiment(stepper, globs or ["*"], module_globs, tolerance)
        if named or not globs:  # a results folder may well name an API that this step does not call
            experiment.refuse_idle_globs()
        effects = experiment.each() if globs else experiment.search()
        totals = experiment.totals("(all suspects together)" if globs else "(every API together)")
        print(write_report(folder, timestamp, effects, totals, experiment.notes(), module_globs))
    return effects
