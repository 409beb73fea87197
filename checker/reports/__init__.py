"""Renders records as files and text."""
