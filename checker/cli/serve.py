"""`apicheck serve`."""

import argparse
from pathlib import Path

_SETTINGS = ("host", "port", "data_dir", "dump_root", "device", "workers", "max_memory", "ray", "retention_days")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each option is also read from the environment, such as APICHECK_DATA_DIR; so is APICHECK_TOKEN."
    add = parser.add_argument
    add("--host", metavar="H", help="address to listen on (default: 127.0.0.1); any other needs a bearer token")
    add("--port", type=int, metavar="P", help="default: 8000; 0 takes a free one")
    add("--data-dir", type=Path, metavar="D", help="where jobs and their results are kept (default: apicheck-jobs)")
    add("--dump-root", type=Path, metavar="R", help="folder whose dumps a request may name instead of uploading them")
    add("--retention-days", type=float, metavar="N", help="delete jobs this long after their end (default: never)")
    add("--device", help="auto (default), cpu, npu, npu:0,1, cuda or cuda:0; jobs get these devices or the CPU")
    add("--workers", type=int, metavar="N", help="worker processes (default: one per core or device)")
    add("--max-memory", type=float, metavar="GIB", help="for all workers together (default: by what is free)")
    add("--ray", metavar="ADDRESS", help="replay on this Ray cluster")


def execute(args: argparse.Namespace) -> int:
    from checker.service.server import serve
    from checker.service.settings import load_settings

    serve(load_settings(**{name: getattr(args, name) for name in _SETTINGS}))
    return 0
