"""The text of a compiled graph, `ms_output_trace_code_graph_N.ir`: each kernel's operands, attributes and source.

A node looks like this. Its first line goes on over several where a constant is a matrix.

      %7(y) = PrimFunc_LayerNorm(%4, %5, %6, I64(-1), F32(1e-07)) primitive_attrs: {format: "NCHW"} cnode_attrs: {...}
          : (<Tensor[Float32], (4, 16)>, ...) -> (<Tuple[Tensor[Float32]*3], TupleShape((4, 16), (4, 1), (4, 1))>)
          # Fullname with scope: (Default/norm-LayerNorm/LayerNorm-op0)
          # In file /home/me/net.py:12, 15~27/        return self.norm(x)/
"""

import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice, repeat
from typing import NamedTuple

from checker.dump.dtypes import parse_dtype
from checker.dump.limits import MAX_NESTING, MAX_RANK
from checker.dump.model import Opaque, Site, Value
from checker.dump.names import printable
from checker.dump.sites import is_framework_file

_NODE = re.compile(r"  %([0-9]{1,9})(?:\([^=]*\))? = (?:PrimFunc_)?([^(]{1,1000})\(")
_TYPES, _NAME, _FRAME = "      : (", "      # Fullname with scope: (", "      # In file "
_PLACE = re.compile(r"(.{1,1000}?)(?::|\()([0-9]{1,9})[^/]{0,40}/(.*)/")
_DEFINITION = re.compile(r"def (\w+)")
_PUNCTUATION = re.compile(r'"[^"]*"|[()\[\]{}<>,]')
_NUMBER = re.compile(r"(Bool|[IU]|B?F)[0-9]{0,2}\(([^()]{1,40})\)")
_CONSTANT = re.compile(r"Tensor\(shape=\[([0-9]{0,9})\], dtype=(\w+), value=\[?([^\[\]]*)\]?\)")
_TENSOR_TYPE = re.compile(r"Tensor\[(\w+)\]\]?(?:\*([0-9]{1,5}))?")
_KERNEL_TYPE = re.compile(r"<([A-Za-z]*[0-9]*)x[A-Z]")
_REF_KEY = re.compile(r"ref_key=([^,>]*)")
_SHAPE = re.compile(r"\(([-0-9, ]*)\)")
_ALIASES = ("Load", "Depend")  # their result is their first operand
WRITING = ("Assign", "Inplace")  # a Primitive whose name begins so writes to its first input
_BRANCHES = ("Switch", "Partial", "ConditionSwitch", "ConditionGather")
_MOST_RESULTS = 2**12
UNKNOWN = Opaque("graph value")


class Form(NamedTuple):
    """What the compiler inferred of a tensor."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None  # None: it is only known when the graph runs
    in_kernel: str | None = None  # the dtype that the kernel has it in, if that is another


class Weight(NamedTuple):
    """A source that outlives the step."""

    name: str


class Operand(NamedTuple):
    source: Hashable | None  # equal wherever the same memory is read; None for a constant
    constant: Value  # UNKNOWN unless the text spells it out
    form: Form | None  # None: it is no tensor
    is_tuple: bool


@dataclass(slots=True)
class Node:
    primitive: str
    position: int
    operands: list[Operand]
    attributes: dict[str, Value]
    results: tuple[Form, ...]
    source: Hashable  # with a result's number, the source of whatever reads that result
    writes_first: bool  # it writes to its first operand, and returns that
    unread: tuple[int, ...] = ()  # of several results, those that no node reads
    scope: str = ""
    frames: list[str] = field(default_factory=list)  # outermost first

    @property
    def has_side_effect(self) -> bool:
        return self.attributes.get("side_effect_mem") is True

    @property
    def site(self) -> Site:
        """The innermost line outside the framework, and the path of the cell."""
        parts = self.scope.split("/")[:-1]
        module = ".".join(part.rpartition("-")[0] for part in parts if "-" in part)
        places = [place for frame in self.frames if (place := _PLACE.match(frame))]
        lines = [at for at, place in enumerate(places) if not _DEFINITION.search(place[3])]
        own = [at for at in lines if not is_framework_file(places[at][1])] or lines
        if not own:
            return Site(module=printable(module) or None)
        file, line, code = places[own[-1]].groups()
        definitions = (_DEFINITION.search(place[3]) for place in reversed(places[: own[-1]]) if place[1] == file)
        function = next((printable(found[1]) for found in definitions if found), None)
        return Site(printable(file), int(line), function, printable(code.strip(), 300), printable(module) or None)


@dataclass
class Graph:
    nodes: dict[str, Node] = field(default_factory=dict)  # by the name in the text, spelled as in a file's
    branches: bool = False  # a run may leave some nodes out


def file_spelling(name: str) -> str:
    """A kernel's name as it stands in a file's."""
    return re.sub(r"[/\\. ]", "_", name)


def read_graph(lines: Iterable[str], number: int) -> Graph:
    """A node that cannot be read is left out, so that the rest can be used."""
    graph, aliases = Graph(), dict[Hashable, Hashable | None]()
    for position, (subgraph, statement, types, comments) in enumerate(_blocks(lines)):
        with suppress(ValueError):
            node = _node(statement, types, position, (number, subgraph), aliases)
            graph.branches |= node.primitive in _BRANCHES
            node.frames = [line[len(_FRAME) :] for line in comments if line.startswith(_FRAME)]
            if name := next((line for line in comments if line.startswith(_NAME)), None):
                node.scope = name[len(_NAME) :].rstrip().removesuffix(")")
                graph.nodes[file_spelling(node.scope)] = node
    _mark_unread(graph)
    return graph


def _mark_unread(graph: Graph) -> None:
    readers = (node for node in graph.nodes.values() if node.primitive not in ("TupleGetItem", "UpdateState"))
    operands = [operand for node in readers for operand in node.operands]
    read, read_whole = {each.source for each in operands}, {each.source for each in operands if each.is_tuple}
    for node in graph.nodes.values():
        if len(node.results) > 1 and (node.source, 0) not in read_whole:
            node.unread = tuple(slot for slot in range(len(node.results)) if (node.source, slot) not in read)


def _blocks(lines: Iterable[str]) -> Iterator[tuple[int, str, list[str], list[str]]]:
    """Each node's subgraph, statement, lines of types and comments."""
    subgraph, statement, types, comments = 0, list[str](), list[str](), list[str]()
    for line in lines:
        if line.startswith("      #"):
            comments.append(line)
        elif line.startswith(_TYPES):
            types.append(line.strip()[2:])
        elif statement and not types and not _NODE.match(line):
            statement.append(line)
        else:
            if statement and types:
                yield subgraph, "".join(statement), types, comments
            statement, types, comments = [line] if _NODE.match(line) else [], [], []
            subgraph += line.startswith("subgraph @")
    if statement and types:
        yield subgraph, "".join(statement), types, comments


def _node(
    statement: str, types: list[str], position: int, place: Hashable, aliases: dict[Hashable, Hashable | None]
) -> Node:
    head = _NODE.match(statement)
    assert head
    texts, end = _items(statement, head.end() - 1)
    given, _, made = types[0].partition(") -> (")
    kinds = _items(f"{given})", 0)[0]
    # A second line has the types of the kernel that was chosen.
    kernel_given, _, kernel_made = "".join(types[1:2]).partition(") -> (")
    operands = [
        _operand(text, kind, in_kernel, place, aliases)
        for (text, kind), in_kernel in zip(zip(texts, kinds, strict=True), _kernel_dtypes(kernel_given), strict=False)
        if not kind.startswith(("<UMonad", "<IOMonad"))  # these only put nodes in order
    ]
    results = tuple(map(_in_kernel, _forms(made), _kernel_dtypes(kernel_made)))
    attributes = {}
    if (start := statement.find(" primitive_attrs: {", end)) >= 0:
        pairs = (item.partition(": ") for item in _items(statement, statement.index("{", start))[0])
        attributes = {name: _literal(text) for name, _, text in pairs}
    source, primitive = (place, f"%{head[1]}"), head[2]
    # A view also counts as a side effect, but has a key of its own.
    same_key = made.startswith("<Ref[") and _REF_KEY.findall(made) == _REF_KEY.findall("".join(kinds[:1]))
    writes = primitive.startswith(WRITING) or (attributes.get("side_effect_mem") is True and same_key)
    node = Node(primitive, position, operands, attributes, results, source, writes)
    if operands and (primitive in _ALIASES or writes):
        aliases[source] = operands[0].source
    elif primitive == "TupleGetItem" and len(texts) == 2:
        aliases[source] = ((place, texts[0]), _literal(texts[1]))
    return node


def _kernel_dtypes(kinds: str) -> Iterator[str | None]:
    return chain(map(parse_dtype, _KERNEL_TYPE.findall(kinds)), repeat(None))


def _in_kernel(form: Form, dtype: str | None) -> Form:
    return form if dtype in (None, form.dtype) else form._replace(in_kernel=dtype)


def _operand(
    text: str, kind: str, in_kernel: str | None, place: Hashable, aliases: dict[Hashable, Hashable | None]
) -> Operand:
    forms = _forms(kind) if kind.startswith(("<Tensor", "<Ref[")) else ()
    form = _in_kernel(forms[0], in_kernel) if forms else None
    is_tuple = kind.startswith(("<Tuple", "<List"))
    if text.startswith("%para") and (key := _REF_KEY.search(kind)):
        return Operand(Weight(key[1]), UNKNOWN, form, is_tuple)
    if text.startswith("%"):
        source = aliases.get((place, text), ((place, text), 0))
        return Operand(source, None if kind.startswith("<None") else UNKNOWN, form, is_tuple)
    return Operand(None, _literal(text), form, is_tuple)


def _items(text: str, start: int) -> tuple[list[str], int]:
    """What the bracket at `start` lists, and where it ends."""
    items, depth, begin = [], 0, start + 1
    for mark in _PUNCTUATION.finditer(text, start):
        sign = mark[0]
        depth += (sign in "([{<") - (sign in ")]}>")
        if depth == 0 or (depth == 1 and sign == ","):
            items.append(text[begin : mark.start()].strip())
            begin = mark.end()
        if depth == 0:
            return [item for item in items if item], mark.end()
    raise ValueError("a bracket is not closed")


@lru_cache(maxsize=4096)
def _forms(kind: str) -> tuple[Form, ...]:
    runs = ([parse_dtype(name)] * int(times or 1) for name, times in _TENSOR_TYPE.findall(kind))
    dtypes = list(islice(chain.from_iterable(runs), _MOST_RESULTS))
    shapes = [tuple(map(int, re.findall("-?[0-9]{1,18}", sizes))) for sizes in _SHAPE.findall(kind)]
    known = [shape if min(shape, default=0) >= 0 and len(shape) <= MAX_RANK else None for shape in shapes]
    return tuple(map(Form, dtypes, known if len(known) == len(dtypes) else [None] * len(dtypes)))


def _literal(text: str, depth: int = 0) -> Value:
    with suppress(ValueError):
        if number := _NUMBER.fullmatch(text):
            return _number(number[2], is_bool=number[1] == "Bool", is_float=number[1].endswith("F"))
        if text.startswith(("(", "[")) and depth < MAX_NESTING:
            items = tuple(_literal(item, depth + 1) for item in _items(text, 0)[0])
            return UNKNOWN if UNKNOWN in items else items
        if constant := _CONSTANT.fullmatch(text):
            length, dtype, values = constant.groups()
            items = tuple(_number(word, dtype == "Bool", "Float" in dtype) for word in values.split())
            if len(items) == int(length or 1):  # a long one is cut short
                return items if length else items[0]
        if text.startswith('"'):
            return printable(text.strip('"'))
        return None if text == "None" else int(text)
    return UNKNOWN


def _number(text: str, is_bool: bool, is_float: bool) -> Value:
    if is_bool:
        return text.lower() in ("1", "true")
    return float(text) if is_float else int(text)
