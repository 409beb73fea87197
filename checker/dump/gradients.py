"""Which argument each recorded gradient belongs to."""

from checker.dump.model import Call, TensorSpec, tensor_specs


def argument_slots(call: Call) -> dict[int, TensorSpec | None] | None:
    """The recorded gradient of each tensor that has a slot of its own; None where slots do not follow arguments."""
    if call.leaf_gradients is not None:
        return dict(enumerate(call.leaf_gradients))
    slots = call.grad_inputs or ()
    if call.api.startswith("Primitive.") or not slots:
        return None
    # MindSpore writes a slot for each positional argument, or for each that is a tensor.
    owners = call.args if len(slots) == len(call.args) else [a for a in call.args if isinstance(a, TensorSpec)]
    places = {id(spec): at for at, spec in enumerate(tensor_specs(call.args))}
    found: dict[int, TensorSpec | None] = {}
    for owner, slot in zip(owners, slots, strict=False):
        if slot is None and not isinstance(owner, TensorSpec):
            continue
        gradients = tensor_specs(slot)
        for at, spec in enumerate(tensor_specs(owner)):
            found[places[id(spec)]] = gradients[at] if at < len(gradients) else None
    return found
