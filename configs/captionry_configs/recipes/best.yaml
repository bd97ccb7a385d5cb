# For the highest score, at several times the default's cost to train and to serve. See docs/results.md.
members: 2
encoder: {name: google/siglip2-large-patch16-256, grid: 8, precision: int8}
generator: {cell_dropout: 0.6}
gan: {lambda: 0, epochs: 8, learning_rate: 2e-4}
