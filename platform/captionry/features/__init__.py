"""The feature store, and the input sources of training."""
