"""The reward of the GAN/SCST phase: a weighted sum of terms. `captionry.config.rewards` is their registry."""
