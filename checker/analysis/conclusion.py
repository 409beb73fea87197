"""What every analysis returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checker.reports.text import one_line


@dataclass
class Conclusion:
    verdict: str
    findings: Sequence[Any]  # the most telling comes first
    notes: Sequence[str]
    counts: dict[str, Any]
    folder: Path
    lines: Sequence[str]  # for a terminal

    @property
    def found(self) -> bool:
        return bool(self.findings)

    @property
    def first(self) -> Any:
        return self.findings[0] if self.findings else None

    def text(self) -> str:
        return "\n".join(map(one_line, self.lines))
