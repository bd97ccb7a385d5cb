"""The objectives that the trainer optimizes."""
