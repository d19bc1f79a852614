"""The run folder: status, history, weights and checkpoints."""
