"""Processes, devices' slots and Ray. Runs a task on a case, and knows no verdict."""
