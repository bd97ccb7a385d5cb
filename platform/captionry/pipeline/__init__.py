"""The stages of a run: the driver plans them, and the workers compute those that are not in the store."""
