"""Compares the parameters of two checkpoints, whatever their formats and shard layouts."""
