"""How much input is accepted. docs/reference/dumps.md lists the same figures."""

GIB = 2**30

MAX_JSON_BYTES = 10 * GIB  # msprobe's own limit
MAX_UNPACKED_BYTES = 256 * GIB
MAX_MEMBERS = 2_000_000  # of an archive
MAX_RECORDS = 5_000_000  # of one file
MAX_RECORD_CHARACTERS = 64 * 2**20
MAX_NAME_CHARACTERS = 1000
MAX_NESTING = 64
MAX_RANK = 64


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"
