"""Settings from command lines and shell scripts. Nothing is run, and words that are no setting go into a digest."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checker.analysis.snapshots import OTHER_TEXT, OTHER_WORDS, hidden
from checker.training.snapshot.secrets import is_numeric, is_secret
from checker.training.snapshot.source import Setting, Source, numbered

_MOST_WORDS = 16  # in the value of one option; the others continue it
_LONGEST_WORD = 1000  # variables that hold each other twice would otherwise grow without bound

_QUOTED = r""" "(?:\\.|[^"\\])*" | '[^']*' """
_SHELL_WORD = re.compile(
    rf"""\#[^\n]* | \d?>&?\d? | [\n;&|<>()]
    | (?: {_QUOTED} | \$\(\(?[^()]{{0,200}}\)\)? | \$\{{[^}}]{{0,200}}\}} | \\. | [^\s;&|<>()\\])+""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^}]{0,200}))?\}")
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)\+?=(.*)", re.DOTALL)
_OPTION = re.compile(r"(--[A-Za-z][\w.-]*|-[a-z]{1,3})(?:=(.*))?", re.DOTALL)
_SEPARATORS = frozenset("\n;&|<>()")
_HYDRA_GROUP = re.compile(r"\+{0,2}([a-z_][a-z0-9_]*(?:/[a-z0-9_]+)+)=([^=].*)", re.DOTALL)
# Any command's short options pass here, and -p is as often a password as not.
_NO_SETTING = re.compile("[pu]|(eq|ne|gt|ge|lt|le)$")
_ONE_DASH = re.compile(r"-(pp|[a-z][a-z_-]{3,})")
_SBATCH = re.compile(r"^#SBATCH[ \t]+(.*)", re.MULTILINE)
_SBATCH_NAMES = re.compile(r"(^|\s)-[Joe]\s*\S+")  # of the job and its logs
# A command's words that say nothing about training.
_IDLE_WORDS = ("", "\n", ";", "export")
_TAKE_OUTPUT_PATHS = ("mkdir", "tee", ">")


class _Word(NamedTuple):
    text: str  # with variables expanded
    raw: str
    is_partial: bool = False  # its text is cut, or holds arithmetic, which is not worked out


_BREAK = _Word("\n", "")


def of_arguments(arguments: Sequence[str]) -> Source:
    source, rest = _parse([_Word(word, word) for word in arguments])
    # Of an option that is given again, the last value is kept; a program may use them all.
    rest += [f"{name}={values}" for name, values in _values_by_name(source.named) if len(set(values)) > 1]
    source.further.append((OTHER_WORDS, hidden(" ".join(rest))))
    return source


def of_script(text: str) -> Source:
    """Variables and options, with variables expanded."""
    text = re.sub(r"\r\n?", "\n", text)
    source, rest = _parse(list(_words(text, {})))
    # Each value of a name is kept once, which loses their order if one comes back.
    rest += [f"{name}={values}" for name, values in _values_by_name(source.named) if 1 < len(set(values)) < len(values)]
    source.named = numbered(dict.fromkeys(source.named))
    slurm, slurm_rest = _parse(list(_words(_SBATCH_NAMES.sub("", "\n".join(_SBATCH.findall(text))), {})))
    source.further += [(f"SBATCH.{name}", value) for name, value in slurm.named + slurm.further]
    source.further.append((OTHER_TEXT, hidden(" ".join(rest + slurm_rest))))
    return source


def _values_by_name(settings: list[Setting]) -> list[tuple[str, list[str]]]:
    values = defaultdict(list)
    for name, value in settings:
        if not is_secret(name, value):
            values[name].append(value)
    return list(values.items())


def _parse(words: list[_Word]) -> tuple[Source, list[str]]:
    """`--name value`, `--name=value`, `--flag` and `name=value`; and the other words as they were written."""
    source, texts = Source(), [word.text for word in words]
    rest = [word.raw for word in words if word.is_partial]
    index, names_outputs = 0, False
    while index < len(words):
        if used := _read_option(texts, index, source) or _read_assignment(texts, index, source):
            index += used
            continue
        word = words[index]
        index += 1
        if word.raw in _TAKE_OUTPUT_PATHS or word.text in _SEPARATORS:
            names_outputs = word.raw in _TAKE_OUTPUT_PATHS
        elif names_outputs and not is_numeric(word.text):
            continue
        if word.raw not in _IDLE_WORDS:
            rest.append(word.raw)
    return source, rest


def _read_option(words: list[str], index: int, source: Source) -> int:
    """Returns the number of words that it has used."""
    word, following = words[index], words[index + 1 : index + 1 + _MOST_WORDS]
    option = _OPTION.fullmatch(word)
    if not (option or _ONE_DASH.fullmatch(word)):
        return 0
    name, equals, value = word.lstrip("-").partition("=")
    values = [] if equals else _values_among(following)
    value = value if equals else ",".join(values) if values else "true"
    if word.startswith("--") or (option and is_numeric(value) and not _NO_SETTING.match(name)):
        source.named.append((name, value))
    elif is_numeric(value) and (name == "pp" or not _NO_SETTING.match(name)):
        source.further.append((name, value))
    else:
        return 0
    start = end = index + 1 + len(values)
    if is_secret(name, value):
        is_taken_for_another = not (equals or values) and following and _ASSIGNMENT.fullmatch(following[0])
        return start - index + 1 if is_taken_for_another else start - index
    # They may be the rest of a list, as in `--data-path 0.7 wiki 0.3 code`, or belong to no option.
    while values and end < len(words) and (is_numeric(words[end]) or not _starts_another(words[end])):
        if _HYDRA_GROUP.fullmatch(words[end]):
            break
        end += 1
    source.continues(name, " ".join(words[start:end]))
    return end - index


def _read_assignment(words: list[str], index: int, source: Source) -> int:
    previous = words[index - 1] if index else ""
    if previous.startswith("-") and is_secret(previous):
        return 0
    if group := _HYDRA_GROUP.fullmatch(words[index]):
        source.further.append((group[1], group[2]))
        return 1
    assignment = _ASSIGNMENT.fullmatch(words[index])
    if not assignment or (assignment[2] in ("", "=") and not assignment[1].islower()):  # Base64 ends like this
        return 0
    source.named.append((assignment[1], assignment[2]))
    return 1


def _starts_another(word: str) -> bool:
    return word in _SEPARATORS or word.startswith("-") or bool(_ASSIGNMENT.fullmatch(word))


def _values_among(following: Sequence[str]) -> list[str]:
    """An option's value: the next word and any numbers after it. A flag has none."""
    values: list[str] = []
    for word in following:
        if not is_numeric(word) and (values or _starts_another(word)):
            break
        values.append(word)
    return values


def _words(text: str, variables: dict[str, str], depth: int = 0) -> Iterator[_Word]:
    def expand(match: re.Match[str]) -> str:
        return variables.get(match[1] or match[2], match[0] if match[3] is None else match[3])

    for word in _SHELL_WORD.findall(text):
        if re.match(r"#|\d?>", word):  # a comment or a redirection
            yield _BREAK if word[0] == "#" else _Word("\n", ">")
            continue
        if not (word := word.replace("\\\n", "")):  # the line goes on
            continue
        word = re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], word, flags=re.VERBOSE | re.DOTALL)
        assignment = _ASSIGNMENT.fullmatch(word)
        name, value = assignment.groups() if assignment else ("", word)
        if depth < 3 and re.search(r"(^\s*|\s)--[A-Za-z]", value) and (name or " " in value) and not is_secret(name):
            variables[name] = "\n"  # a group of options: it is read here, and ends an option where it is used
            yield from (_Word("\n", name), *_words(value, variables, depth + 1), _BREAK)
            continue
        value = _VARIABLE.sub(expand, value)
        is_partial = len(value) > _LONGEST_WORD or "$((" in word
        value = value[:_LONGEST_WORD]
        if not name:
            yield _Word(value, word, is_partial)
        elif value:
            variables[name] = value
            yield _Word(f"{name}={value}", word, is_partial)
        else:
            variables[name] = "\n"  # an array, whose words follow it
            yield _Word("\n", word)
