"""The command line's messages, in words that hold for the service's clients."""

import re
from pathlib import Path

_OF_A_JOB = ("device", "exclude", "include", "probe", "replay", "standard", "strict", "target", "timeout")
_WORDS = {
    **{name: f"the option \u201c{name}\u201d" for name in _OF_A_JOB},
    "min-coverage": "coverage that a verdict needs",
    "max-memory": "the service\u2019s setting MAX_MEMORY",
}
_FLAG = re.compile(rf"(?<![\w-])--({'|'.join(_WORDS)})(?![\w-])")


def without_flags(text: str) -> str:
    """Safe on HTML and JSON too: the new words need no escapes."""
    return _FLAG.sub(lambda flag: _WORDS[flag[1]], text)


def for_clients(message: str, data_dir: Path) -> str:
    """Nor do they learn where the server keeps its files."""
    return without_flags(message.replace(f"{data_dir}/", ""))
