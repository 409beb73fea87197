"""Tensors in, records out: metrics, standards and likely causes."""
