"""Files from templates. Each page extends base.html, which has the blocks `title`, `head`, `body` and `script`."""

from functools import cache
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checker import __version__
from checker.reports.folder import SUMMARY, write_json, writing
from checker.reports.text import one_line

if TYPE_CHECKING:
    from jinja2 import Environment

ANSWER_VERSION = 1  # of the summary.json of every command but `run`


@cache
def environment() -> "Environment":
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("checker.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals["version"] = __version__
    pages.filters.update(thousands="{:,}".format, xml=lambda text: escape(one_line(text)))
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return pages


def render(template: str, **context: Any) -> str:
    return environment().get_template(template).render(context)


def write_page(path: Path, template: str, **context: Any) -> None:
    with writing(path) as file:
        file.writelines(environment().get_template(template).generate(context))


def write_answer(
    folder: Path, command: str, timestamp: str, found: bool, verdict: str, details: dict, template: str, **page: Any
) -> None:
    """The report.html and summary.json of every command but `run`."""
    answer = {"command": command, "timestamp": timestamp, "exit_status": int(found), "found": found, "verdict": verdict}
    write_page(folder / "report.html", template, **answer, **page)
    write_json(folder / SUMMARY, {"version": ANSWER_VERSION, **answer, **details})
