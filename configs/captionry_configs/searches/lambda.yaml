# The reward's mix and the two learning rates of the GAN phase. All trials share one MLE phase and one discriminator.
space:
  gan.lambda: {low: 0.05, high: 0.8}
  gan.learning_rate: {low: 5e-5, high: 6e-4, log: true}
  gan.discriminator_learning_rate: {low: 3e-5, high: 1e-3, log: true}
