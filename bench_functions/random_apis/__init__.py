"""Rows."""

from bench_functions.api import Table

MINDSPORE: Table = {}
PYTORCH: Table = {}
