"""Tensors for a replay, from files or from statistics."""
