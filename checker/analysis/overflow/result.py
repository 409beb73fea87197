"""What the replay of an overflow shows. Imports no framework."""

from dataclasses import dataclass


@dataclass
class Overflows:
    """Whether each side overflows; None where it did not run, and `problem` says why."""

    bench: bool | None = None
    peak: float = 0.0  # the bench's largest finite magnitude
    device: bool | None = None
    problem: str = ""
    note: str = ""  # what was guessed of the call
    settled: bool = True  # the guesses hold every possibility
