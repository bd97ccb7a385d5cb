"""The trainer, its data-parallel and checkpoint support, and the objectives that it optimizes."""
