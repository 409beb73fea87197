"""What the analyses of dumps know of each operator. It imports no framework, so that they start at once."""

import re
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import lru_cache


class Trait(Flag):
    __hash__ = object.__hash__  # Flag's own is written in Python, and `has_trait` is asked millions of times

    EXPONENTIAL = auto()  # the absolute error of a large argument becomes a relative one
    DIVIDES = auto()  # its smallest divisor decides its error
    STEPS = auto()  # a rounding can move an element across a step of its result
    STEPS_BACKWARD = auto()  # or of its gradient
    COMPOSITE = auto()  # msprobe records the gradient of its last step, which may merely have an argument's shape
    NORMALISES = auto()  # it scales each row by the row's own statistics, and is smooth at a row of zeros
    MASK_KEEPS = auto()  # in its boolean mask, True marks what takes part
    CANCELS = auto()  # its result can be far smaller than its terms
    RANDOM = auto()
    NEGATES = auto()  # it turns a mask's -inf into +inf
    SCALES = auto()  # it does that if a scalar argument is negative
    WRITES_CONSTANTS = auto()  # given to it as arguments, which may be infinite on purpose
    OVERWRITES = auto()  # its first argument, or takes only the shape of that
    UNINITIALISED = auto()  # its result holds whatever was in memory
    WORKSPACE = auto()  # all its outputs but one may be uninitialised, or hold the -inf of a masked row
    RESULT_LAST = auto()  # as a Primitive, it puts that one output last and not first
    VIEW = auto()  # it may return its input's memory, and run no kernel
    SEPARABLE = auto()  # along some axis, each index of its result needs only that index of its large arguments
    ON_LISTS = auto()  # it takes lists of tensors, and each output comes from those at its own place in them
    CLASS_LOSS = auto()  # of scores and targets, with torch's `weight`, `ignore_index` and `reduction`
    COLLECTIVE = auto()  # as a Primitive, it exchanges tensors between ranks
    ATTENDS = auto()  # it gives a row that is fully masked values that depend on the fill, or on the kernel
    FUSED = auto()  # other code does its work in several calls
    UPDATES = auto()  # it writes its first argument, though its name does not say so
    RECEIVES = auto()  # as a collective, it only writes to its first argument


# An entry has the names of one operator, or globs for a family, as `operation` spells them.
TRAITS = {
    "abs": Trait.NEGATES | Trait.STEPS_BACKWARD,
    "absolute foreachabs": Trait.STEPS_BACKWARD,
    "*adam*": Trait.DIVIDES,
    "broadcastto contiguous detach diagonal getitem narrow reshape split to transpose unbind unflatten": Trait.VIEW,
    "add sub mul div neg pow square sqrt rsqrt exp log where maskedfill to contiguous clone": Trait.SEPARABLE,
    "allgather* alltoall* reducescatter*": Trait.COLLECTIVE | Trait.RECEIVES,
    "allreduce broadcast": Trait.COLLECTIVE,
    "assign copy inplacecopy zero *like": Trait.OVERWRITES,
    "*attention*": Trait.EXPONENTIAL | Trait.COMPOSITE | Trait.WORKSPACE,
    "*attention* crossentropy* groupnorm* *layernorm* *rmsnorm* *softmax*": Trait.NORMALISES,
    "*attention* softmax *maskedsoftmax*": Trait.ATTENDS,
    "*attention* *layernorm* *rmsnorm* groupnorm* *softmax* crossentropy* *rotary*": Trait.FUSED,
    "*gelu* silu swiglu linear addmm conv*": Trait.FUSED,
    "*adam* apply* assign* inplace* sgd": Trait.UPDATES,
    "batchnorm*": Trait.WORKSPACE,
    "bernoulli": Trait.RANDOM | Trait.STEPS | Trait.OVERWRITES,
    "ceil floor round trunc sign": Trait.STEPS,
    "*clamp* threshold maximum minimum": Trait.STEPS_BACKWARD | Trait.WRITES_CONSTANTS,
    "crossentropy nllloss": Trait.SEPARABLE | Trait.CLASS_LOSS,
    "*div log reciprocal rsqrt": Trait.DIVIDES,
    "div mul": Trait.SCALES,
    "*dropout* rand* standardnormal*": Trait.RANDOM,
    "empty emptylike emptystrided newempty newemptystrided resize": Trait.UNINITIALISED,
    "*entropy* *softmax*": Trait.EXPONENTIAL | Trait.COMPOSITE,
    "*exp sigmoid sin cos tan": Trait.EXPONENTIAL,
    "exponential normal random uniform": Trait.RANDOM | Trait.OVERWRITES,
    "fill setitem": Trait.WRITES_CONSTANTS | Trait.OVERWRITES,
    "*fill* *full* *pad* *put *scatter* scalar*tensor where": Trait.WRITES_CONSTANTS,
    "flashattentionscore": Trait.RESULT_LAST,
    "floordiv* fmod mod remainder": Trait.STEPS,
    "*foreach* fusedadam* fusedsgd": Trait.ON_LISTS,
    "*linear* *loss* *norm* kldiv softmin": Trait.COMPOSITE,
    "linear matmul addmm baddbmm sum mean logsumexp layernorm *softmax softmaxcrossentropywithlogits": Trait.SEPARABLE,
    "*max* *min* *median *sort* topk*": Trait.STEPS_BACKWARD,
    "mean sum": Trait.CANCELS,
    "multinomial*": Trait.RANDOM | Trait.STEPS,
    "neg norm rsub square sub": Trait.NEGATES,
    "pow": Trait.EXPONENTIAL | Trait.NEGATES,
    "*relu* hard* *l1loss*": Trait.STEPS_BACKWARD,
    "relu gelu silu sigmoid tanh swiglu": Trait.SEPARABLE,
    "scaleddotproductattention": Trait.MASK_KEEPS,
    "scatter": Trait.RECEIVES,
}
# Dumps hold these too, but they have no reference and so are not in the catalogue.
_UNCATALOGUED_TRAITS = {
    "emptywithformat": Trait.UNINITIALISED,
    "recv irecv": Trait.RECEIVES,
    "send receive": Trait.COLLECTIVE,
    "tensor astensor newtensor": Trait.WRITES_CONSTANTS,
}
SYNONYMS = {
    **dict.fromkeys(("bmm", "mm", "batchmatmul"), "matmul"),
    **dict.fromkeys(("truediv", "divide", "truedivide", "realdiv"), "div"),
    **dict.fromkeys(("view", "viewas", "reshapeas", "flatten", "squeeze", "unsqueeze", "expanddims"), "reshape"),
    **dict.fromkeys(("permute", "swapaxes", "swapdims", "t"), "transpose"),
    **dict.fromkeys(("cast", "astype", "type", "typeas", "float", "half", "bfloat16", "double", "long"), "to"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("expand", "expandas"), "broadcastto"),
    **{"dense": "linear", "multiply": "mul", "subtract": "sub", "negative": "neg", "clip": "clamp", "chunk": "split"},
    **{"reducemean": "mean", "reducesum": "sum", "swish": "silu", "select": "where", "maxpool": "maxpool2d"},
}
# What one framework's layer may call where another's calls the second.
RELATED = {"embedding": "gather", "indexselect": "gather", "addmm": "linear", "matmul": "linear"}
# Settings that a call has though it does not name them, by API or else by operation.
IMPLIED_SETTINGS = {"Primitive.GeLU": {"approximate": "tanh"}, "gelu": {"approximate": "none"}}
_OPERATOR = re.compile(r"__(?:i(?=add|sub|mul|truediv|pow|matmul|and|or)|r(?=add|mul))?(\w+)__")


@lru_cache(maxsize=4096)
def operation(api: str) -> str:
    """One spelling for what the frameworks' functions, methods, operators and Primitives do: `add`, `conv2d`."""
    name = api.rpartition(".")[2]
    if operator := _OPERATOR.fullmatch(name):
        name = operator[1]
    name = name.lower().removeprefix("npu_").removesuffix("_ext").replace("_", "")
    return SYNONYMS.get(name, name)


@lru_cache(maxsize=16384)
def has_trait(api: str, trait: Trait) -> bool:
    rows = (names for names, traits in (TRAITS | _UNCATALOGUED_TRAITS).items() if trait in traits)
    return any(fnmatchcase(operation(api), glob) for names in rows for glob in names.split())


@lru_cache(maxsize=4096)
def is_communication(api: str) -> bool:
    prefix = api.partition(".")[0]
    return prefix.endswith("Distributed") or (prefix == "Primitive" and has_trait(api, Trait.COLLECTIVE))
