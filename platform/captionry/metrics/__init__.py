"""Caption metrics: on text for reports, and on token ids for training."""
