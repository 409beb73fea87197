"""One case: rebuild it, observe the device or the record, and decide."""
