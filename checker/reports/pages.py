"""HTML pages. Each template extends base.html, which has the blocks `title`, `head`, `body` and `script`."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checker import __version__
from checker.reports.folder import writing

if TYPE_CHECKING:
    from jinja2 import Environment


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
    pages.filters["thousands"] = "{:,}".format
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return pages


def render(template: str, **context: Any) -> str:
    return environment().get_template(template).render(context)


def write_page(path: Path, template: str, **context: Any) -> None:
    with writing(path) as file:
        file.writelines(environment().get_template(template).generate(context))
