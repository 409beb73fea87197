"""The parts of `checker.record`: instrument -> tracer -> encoded records -> keeper -> dump."""
