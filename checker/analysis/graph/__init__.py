"""Draws the backward graph of a dump, or of a live PyTorch or Paddle tensor."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checker.analysis.conclusion import Conclusion
from checker.analysis.graph.dot import legend, to_dot, to_svg
from checker.analysis.graph.folding import fold
from checker.analysis.graph.from_dump import graph_of_dump
from checker.analysis.graph.model import Graph, worst
from checker.analysis.opening import open_measured
from checker.analysis.overflow import SearchedDump
from checker.dump.model import Dump
from checker.dump.reader import collector_paused
from checker.errors import InputError, OptionError
from checker.reports.folder import results_folder, writing
from checker.reports.pages import write_answer
from checker.reports.stored import find_results, read_results
from checker.reports.text import count


@dataclass
class Drawing(Conclusion):
    graph: Graph  # before folding


def draw_graph(
    source: Any,
    out: str | Path | None = None,
    *,
    results: str | Path | None = None,
    expand: Sequence[str] | str = (),
    model: Any = None,
    gradients: bool = True,
) -> Drawing:
    """Writes graph.svg, graph.dot, report.html and summary.json in `out`.

    source: a dump, or the tensor that a PyTorch or Paddle model has just computed.
    results: the folder of an `apicheck run` on the same dump; its verdicts colour the nodes.
    expand: globs on the names of modules and calls that are never folded; `*` draws everything.
    model: for a tensor, names the weights and modules.
    gradients: for a tensor, whether to run a backward pass for the gradients' statistics.
    """
    sources = {}
    with collector_paused():
        if isinstance(source, (str, os.PathLike, list)):
            with open_measured(source) as dumps:
                graph, sources = _graph_of_dumps(dumps, results), {"Dump": dumps[0].source}
        else:
            from checker.analysis.graph.autograd import autograd_of
            from checker.analysis.graph.live import graph_of_tensor

            if (autograd := autograd_of(source)) is None:
                raise OptionError(f"expected a dump, or a PyTorch or Paddle tensor, not {type(source).__name__}")
            graph = graph_of_tensor(autograd, source, model, gradients)
        shown = fold(graph, [expand] if isinstance(expand, str) else expand)
    first = graph.first
    verdict = f"First {first.status}: {first.name}" if first else f"Drew {count(len(graph.functions), 'function')}"
    counts = {"functions": len(graph.functions), "drawn": len(shown.functions)}
    with results_folder(out, "graph", ("graph.dot", "graph.svg")) as (folder, timestamp):
        dot = to_dot(shown)
        with writing(folder / "graph.dot") as file:
            file.write(dot)
        with writing(folder / "graph.svg") as file:
            file.write(to_svg(dot))
        details = {"first": first and {"call": first.name, "kind": first.status}, "notes": legend(shown), **counts}
        write_answer(folder, "graph", timestamp, first is not None, verdict, details, "graph.html", sources=sources)
    lines = [verdict, *graph.notes, f"Picture: {folder / 'graph.svg'}"]
    return Drawing(verdict, [first] if first else [], graph.notes, counts, folder, lines, graph)


def _graph_of_dumps(dumps: list[Dump], results: str | Path | None) -> Graph:
    """Of several steps and ranks, the one that overflowed first; else the first with an error; else the first."""
    rows = read_results(find_results(Path(results))[0]) if results else {}
    statuses = {name: worst(*(s.value for s in (row.forward, row.backward) if s)) for name, row in rows.items()}

    def verdicts(dump: Dump) -> dict[str, str]:
        # The results may be of the whole dump where one rank is drawn.
        prefixes = (dump.label, f"step{dump.step}/rank{dump.rank}/", f"rank{dump.rank}/")
        found = ({c.name: statuses[p + c.name] for c in dump.calls if p + c.name in statuses} for p in prefixes)
        return next(filter(None, found), {}) if statuses else {}

    traces = [SearchedDump(dump) for dump in dumps]
    chosen = min((trace for trace in traces if trace.events), key=SearchedDump.place, default=None)
    chosen = chosen or next((trace for trace in traces if "error" in verdicts(trace.dump).values()), traces[0])
    if results and not verdicts(chosen.dump):
        raise InputError(f"{results} has no verdict for any call of this dump; give the results of a run on it")
    graph = graph_of_dump(chosen, verdicts(chosen.dump))
    if len(dumps) > 1:
        graph.notes.append(f"This is {chosen.dump.label} of {len(dumps)} dumps; name another's folder to draw that.")
    return graph
