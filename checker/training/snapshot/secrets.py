"""Decides what a snapshot may hold. Text is kept only if both its name and its look say that it is harmless."""

import os
import re
from collections.abc import Iterable

from checker.analysis.snapshots import HIDDEN, SECRET, UNREAD, hidden

_SECRET_WORDS = re.compile(
    r"secret|passw|passphrase|passcode|credential|(api|auth|access|private|license|hub|hf)_?(key|token)"
    r"|(^|_)(pwd|pw|mima|auth|authorization|cookies?|creds?|ak|sk|signature|dsn|webhook|bearer|otp|login)(_|$)"
    r"|(^|_)(pat|pin)$"
)
# These also name ordinary settings, such as max_token and pass_rate.
_DOUBTFUL_WORDS = re.compile(r"(^|_)pass(_|$)|(^|_)code$|keys?$|token$")
_HARMLESS = re.compile(
    r"(^|_)(bos|eos|eod|pad|unk|sep|cls|mask|per|stop)_token$|remote_code$"
    r"|(^|_)(ignore|json|input|output|label|text|sort|group|mask|loss|prompt|metric)_keys?$"
)
_AMOUNT = re.compile(r"(^|_)(max|min|num|n|top|rate|ratio|count|size|len|length)(_|$)")
_SHORTEST_PIN = 4
_SIGNED_URL_FIELDS = re.compile(r"sig|expires|se|st|policy|x-(amz|goog|obs|oss)-.*", re.IGNORECASE)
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


def is_secret(name: str, value: str = "") -> bool:
    """Also true of everything below a secret in a dotted name. A number can clear a doubtful name."""
    for part in (part.rstrip("0123456789_") for part in snake_case(name).split(".")):
        if _SECRET_WORDS.search(part):
            return True
        if _DOUBTFUL_WORDS.search(part) and not _HARMLESS.search(part):
            is_amount = len(value) < _SHORTEST_PIN or _AMOUNT.search(part)
            if not (is_numeric(value) and is_amount):
                return True
    return False


def is_numeric(text: str) -> bool:
    return all(map(_NUMBERS.fullmatch, re.split(r"[,\s]+", text.strip("[]() "))))


def url_tail(text: str) -> str:
    """What a value's digest leaves out after `?` or `#`, such as a version, without the fields that sign a URL."""
    if len(text) > _MAX_TEXT:  # its digest leaves out nothing
        return ""
    fields = [field for tail in _CREDENTIALS.findall(text) if tail[0] in "?#" for field in tail[1:].split("&")]
    named = ((field.partition("=")[0], field) for field in fields)
    return "&".join(field for name, field in named if not (is_secret(name) or _SIGNED_URL_FIELDS.fullmatch(name)))


class Censor:
    def __init__(self, settings: Iterable[tuple[str, str]]) -> None:
        """The values of secret settings are also hidden wherever else they turn up."""
        named = [*settings, *(item for item in os.environ.items() if item[0] not in ("PWD", "OLDPWD"))]
        self._known = {value for name, value in named if len(value) >= 6 and is_secret(name, value)}

    def name(self, name: str) -> str:
        return name if self._is_plain(name, " #") else _hidden(name)

    def value(self, name: str, text: str, *, is_descriptive: bool = False, also: str = "") -> str:
        """`also` are the characters that plain text may hold besides the usual ones."""
        if text in (SECRET, UNREAD) or HIDDEN.fullmatch(text):
            return text
        if text.lower() in ("true", "false", "yes", "no", "on", "off", "none", "null", "~"):
            return text
        if is_secret(name, text) or text in self._known:
            return SECRET
        if not text or is_numeric(text) or _COMMON_VALUES.fullmatch(text.lower()):
            return text
        last = snake_case(name).rpartition(".")[2].rstrip("0123456789_")
        if (is_descriptive or _DESCRIPTIVE.search(last)) and self._is_plain(text, also):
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
    return hidden(_CREDENTIALS.sub("", text) if len(text) <= _MAX_TEXT else text)
