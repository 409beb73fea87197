"""Rows."""

from bench_functions.api import Table

TABLE: Table = {}
