"""The text of a script that shows a finding. Its fields are Python source unless they say otherwise."""

from dataclasses import dataclass, field

from checker.reports.pages import environment


@dataclass
class Script:
    about: dict[str, str]  # plain text, printed first
    framework: str  # mindspore or pytorch
    device: str  # cpu, cuda or npu; or auto
    inputs: list[str]
    incoming: list[str]  # the gradient that arrives at each output; empty without a backward pass
    wanted: list[int]  # the inputs whose gradients are taken
    writes: bool  # the call may write to its inputs
    tested: list[str]  # a function's lines
    module: str = ""  # that those lines need
    reference: list[str] = field(default_factory=list)  # a function's lines; or none, and `expected`
    widened: bool = True  # the reference runs in float64
    expected: str = ""
    canonical: list[str] = field(default_factory=list)  # a function's lines, which take this many outputs:
    outputs: int = 0
    checks: list[str] = field(default_factory=list)  # calls that return a complaint or None
    recorded: str = ""  # the dump's own outputs and gradients
    timeout: float = 0  # for a hang
    launches: int = 1  # the most, for a fault that comes and goes


def render_script(script: Script) -> str:
    """It defines only the helpers that it uses."""
    source = " ".join(
        (*script.inputs, *script.incoming, *script.tested, *script.reference, *script.canonical, *script.checks)
    )
    source += script.expected + script.recorded
    template = environment().get_template("repro.py.jinja")
    return template.render(vars(script), uses=lambda helper: f"{helper}(" in source, ascii=ascii) + "\n"
