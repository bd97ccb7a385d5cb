space:
  gan.lambda: [0.1, 0.5]
sampler: grid
concurrent: 1
early_stopping: null
