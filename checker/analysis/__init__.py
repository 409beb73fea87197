"""Questions about dumps and checkpoints."""
