"""A tensor that changed between two calls gets a record of its own, so that neither call is blamed."""

from checker.dump.model import CompositeKind
from checker.training.recorder.encoding import Change, EncodedRecord, TensorEntry
from checker.training.recorder.instrument import Instrument
from checker.training.recorder.keepers import finish_statistics

OVERWRITTEN = "Memory.overwritten"


def overwrite_record(instrument: Instrument, change: Change) -> EncodedRecord | None:
    """It has statistics alone: the values are in the two records that it names. None for a buffer that was filled."""
    if not change.is_unexpected:
        return None
    record = EncodedRecord("", tensors=[_without_values(change.before), _without_values(change.after)])
    finish_statistics(instrument, [record])
    before, after = record.tensors
    if before.get("Min") == before.get("Max") and not before.get("requires_grad"):
        return None
    names = {"after": change.earlier, "before": change.later}
    record.body = {
        "input_args": [before],
        "input_kwargs": {key: {"type": "str", "value": name} for key, name in names.items()},
        "output": [after],
        "composite": {"kind": CompositeKind.OVERWRITE.value, "program": {"gap": "no recorded call made it"}},
    }
    return record


def _without_values(entry: TensorEntry) -> TensorEntry:
    bare = TensorEntry({key: value for key, value in entry.items() if key != "data_name"})
    bare.pending, bare.copy_of_values = entry.pending, None
    return bare
