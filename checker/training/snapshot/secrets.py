"""Decides what a snapshot may hold. Text is kept only if both its name and its look say that it is harmless."""

import hashlib
import os
import re
from collections.abc import Iterable

SECRET = "(secret)"

_SECRET_WORDS = re.compile(
    r"secret|passw|passphrase|passcode|credential|(api|auth|access|private|license|hub|hf)_?(key|token)"
    r"|(^|_)(pwd|pw|pass|auth|authorization|cookies?|creds?|ak|sk|signature|dsn|webhook|bearer|otp|login)(_|$)"
    r"|(^|_)(pat|pin|code)$|keys?$|token$"
)
_HARMLESS = re.compile(r"(^|_)(bos|eos|eod|pad|unk|sep|cls|mask|per)_token$|^(ignore|json|input|label|text)_keys?$")
_DESCRIPTIVE = re.compile(
    r"(^|_)(d?type|precision|optim|optimizer|scheduler|schedule|style|norm|normalization|act|activation|fn|func|function"
    r"|mode|impl|implementation|backend|algo|algorithm|method|loss|tokenizer|model|arch|architectures?|data|dataset|path"
    r"|dir|file|name|level|format|strategy|policy|granularity|layout|split|device|target|init|reduction|task|class|load"
    r"|save|config|stage|version|modules|lr)$"
)
_COMMON_VALUES = re.compile(r"auto|b?f(p|loat)?(8|16|32|64)|tf32|adamw?|sgd|cosine|linear|constant")
_NUMBERS = re.compile(r"[-+]?(\d{1,20}(\.\d{0,20})?|\.\d{1,20})([eE][-+]?\d{1,3})?|-?inf|nan")
_WORDS = re.compile(r"[a-z]{1,20}|[A-Z]{1,20}|[a-z]{0,12}([A-Z]{1,5}\d?[A-Z]{0,4}[a-z]{2,14})+[A-Z]{0,3}")
_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=\w)[?#]\S*")
_MAX_TEXT = 300


def snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def is_secret(name: str) -> bool:
    """Also true of everything below a secret in a dotted name."""
    parts = (part.rstrip("0123456789_") for part in snake_case(name).split("."))
    return any(_SECRET_WORDS.search(part) and not _HARMLESS.search(part) for part in parts)


def is_numeric(text: str) -> bool:
    return all(map(_NUMBERS.fullmatch, re.split(r"[,\s]+", text.strip("[]() "))))


def fingerprint(text: str) -> str:
    """Twelve bits: enough to tell that two texts differ, and too few to confirm a guess at one."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:3]


class Censor:
    def __init__(self, settings: Iterable[tuple[str, str]]) -> None:
        """The values of secret settings are also hidden wherever else they turn up."""
        named = [*settings, *(item for item in os.environ.items() if item[0] not in ("PWD", "OLDPWD"))]
        self._known = {value for name, value in named if len(value) >= 6 and is_secret(name)}

    def name(self, name: str) -> str:
        return name if self._is_plain(name, " #") else _hidden(name)

    def value(self, name: str, text: str, *, is_descriptive: bool = False) -> str:
        if text.lower() in ("true", "false", "yes", "no", "on", "off", "none", "null", "~"):
            return text
        if is_secret(name) or text in self._known:
            return SECRET
        if not text or is_numeric(text) or _COMMON_VALUES.fullmatch(text.lower()):
            return text
        last = snake_case(name).rpartition(".")[2].rstrip("0123456789_")
        if (is_descriptive or _DESCRIPTIVE.search(last)) and self._is_plain(text, ":;" if is_descriptive else ""):
            return text
        return _hidden(text)

    def _is_plain(self, text: str, also: str) -> bool:
        """Words and paths: no URL, and nothing that looks generated."""
        return (
            len(text) <= _MAX_TEXT
            and not re.search(rf"[^\w./,+~{also}-]|://", text)
            and all(map(_WORDS.fullmatch, re.findall(r"[A-Za-z0-9]{12,}", text)))
            and not any(secret in text for secret in self._known)
        )


def _hidden(text: str) -> str:
    return f"(hidden {fingerprint(_CREDENTIALS.sub('', text) if len(text) <= _MAX_TEXT else text)})"
