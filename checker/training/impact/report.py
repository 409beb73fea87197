"""The effects as a table for the terminal, a CSV, a page and summary.json."""

import glob
import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from checker.reports.pages import write_answer
from checker.reports.tables import write_csv
from checker.reports.text import one_line

_HEADER = ("API", "Calls", "Loss", "Gradients", "Update", "Most affected", "Verdict")


@dataclass
class Effect:
    """What changes, relative to its size, when one API runs on the bench."""

    api: str
    calls: int
    loss: float
    gradients: float  # of the gradient that changes most
    update: float | None  # of the weight whose update changes most; None if the step has no update
    parameter: str  # the one that is most affected
    matters: bool  # neither the step's own noise nor rounding explains the change
    within_noise: bool
    workaround: str = ""

    @property
    def verdict(self) -> str:
        if self.matters:
            return "matters"
        if not (self.loss or self.gradients or self.update):
            return "no change"
        return "within the step's noise" if self.within_noise else "as small as rounding"


def workaround(apis: Sequence[str], module_globs: Sequence[str]) -> str:
    arguments = [json.dumps(glob.escape(api)) for api in apis]
    if module_globs:
        arguments.append(f"module={json.dumps(module_globs[0] if len(module_globs) == 1 else list(module_globs))}")
    return f"with checker.substitute({', '.join(arguments)}):"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}" if value else "0"


def _cells(effect: Effect) -> list[str]:
    numbers = map(_number, (effect.loss, effect.gradients, effect.update))
    return [effect.api, f"{effect.calls:,}" if effect.calls else "", *numbers, effect.parameter, effect.verdict]


def write_report(
    folder: Path,
    timestamp: str,
    effects: Sequence[Effect],
    totals: Sequence[Effect],
    notes: Sequence[str],
    module_globs: Sequence[str],
) -> str:
    """Gives the text for a terminal. `totals` are the rows that are of no single API."""
    needed = [effect.api for effect in effects if effect.matters]
    if not needed and any(total.matters for total in totals):
        needed = [effect.api for effect in effects]  # they matter only together
    verdict = "No substitution changes the step beyond its noise and rounding."
    remedies = []
    if needed:
        verdict = f"The step changes when {', '.join(needed)} {'runs' if len(needed) == 1 else 'run'} on the bench."
        options = [word for module in module_globs for word in ("--module", module)]
        command = shlex.join(["apicheck", "substitute", *map(glob.escape, needed), *options, "--", "COMMAND"])
        remedies = [workaround(needed, module_globs), command]
    everything = [*effects, *totals]
    rows = [_cells(effect) for effect in everything]
    table = folder / f"impact_result_{timestamp}.csv"
    write_csv(
        table,
        (*_HEADER, "Workaround"),
        ((x.api, x.calls, x.loss, x.gradients, x.update, x.parameter, x.verdict, x.workaround) for x in everything),
    )
    details = {"effects": list(map(asdict, effects)), "totals": list(map(asdict, totals)), "notes": list(notes)}
    page = {"header": _HEADER, "rows": zip(rows, everything, strict=True), "notes": notes, "remedies": remedies}
    write_answer(folder, "impact", timestamp, bool(needed), verdict, details, "impact.html", table=table.name, **page)

    widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
    lines = [verdict, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in (_HEADER, *rows)), ""]
    if remedies:
        lines += ["To train past it, use one of these:", *(f"  {remedy}" for remedy in remedies), ""]
    return "\n".join(map(one_line, [*lines, *notes, f"Results: {folder / 'report.html'}"]))
