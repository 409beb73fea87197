"""What each API means: the catalogue and its reference functions."""
