"""`apicheck apis`: lists and searches the catalogue."""

import argparse
import json
import re
import sys
from difflib import get_close_matches
from fnmatch import fnmatchcase

from checker.errors import OptionError
from checker.reports.text import count, one_line

_CALL_SUFFIX = re.compile(r"\.[0-9]+(\.(forward|backward))?$")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("search", nargs="*", help="part of a name, or a glob such as 'Mint.*pool*'; case is ignored")
    parser.add_argument("--framework", choices=("mindspore", "pytorch", "mindtorch"), help="default: the first two")
    parser.add_argument("--reference", action="append", default=[], metavar="FILE", help="a file of your own operators")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _matches(name: str, search: str) -> bool:
    name, search = name.lower(), _CALL_SUFFIX.sub("", search.lower())
    if not any(wildcard in search for wildcard in "*?["):
        return search in name
    return fnmatchcase(name, search) or fnmatchcase(name.partition(".")[2], search)


def _kinds(framework: str) -> dict[str, str]:
    from bench_functions.catalogue import table
    from checker.plan.collectives import collective_apis

    kinds = {name: "random" if api.randomness else api.kind.value for name, api in table(framework).items()}
    return kinds | dict.fromkeys(collective_apis(framework), "collective")


def execute(args: argparse.Namespace) -> int:
    from bench_functions.registry import RegistryError, load_references, registered

    try:
        load_references(args.reference)
    except RegistryError as error:
        raise OptionError(str(error)) from error
    rows = [
        {"framework": framework, "api": name, "kind": kind, "registered": name in registered(framework)}
        for framework in ([args.framework] if args.framework else ["mindspore", "pytorch"])
        for name, kind in sorted(_kinds(framework).items())
    ]
    found = [row for row in rows if any(_matches(str(row["api"]), search) for search in args.search or [""])]
    if args.json:
        print(json.dumps(found, indent=1))
        return 0
    width = max((len(str(row["api"])) for row in found), default=0)
    for row in found:
        origin = " (registered)" if row["registered"] else ""
        print(one_line(f"{row['framework']:<10} {row['api']:<{width}}  {row['kind']}{origin}"))
    summary = count(len(found), "API")
    if not found:
        bare = {str(row["api"]).partition(".")[2] for row in rows}
        near = [name for search in args.search for name in get_close_matches(search.split(".", 1)[-1], bare)]
        similar = f" Similar: {', '.join(near)}." if near else ""
        summary = f"No API matches.{similar} Add your own with --reference."
    print(one_line(summary), file=sys.stderr)
    return 0
