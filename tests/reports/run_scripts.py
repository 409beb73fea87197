"""Runs scripts, each in a fork in which apicheck cannot be imported, and prints their exit statuses and output."""

import json
import os
import runpy
import sys
import tempfile
import traceback
from importlib import import_module


def run(script, fixed):
    with tempfile.TemporaryFile("w+") as output:
        if not (child := os.fork()):
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            os.environ.update({"KERNELS_FIXED": "1"} if fixed else {})
            sys.argv, status = [script], 1
            try:
                runpy.run_path(script, run_name="__main__")
            except SystemExit as end:
                status = end.code
            except Exception:
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return status, output.read()


if __name__ == "__main__":
    framework, *scripts = sys.argv[1:]
    sys.modules.update(checker=None, bench_functions=None)
    for module in ("torch", framework):
        import_module(module)
    print(json.dumps({script: [run(script, fixed) for fixed in (False, True)] for script in scripts}))
