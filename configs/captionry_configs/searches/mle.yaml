# The generator's learning rate, dropout and size. Trials that MLE leaves in the lead go on to the GAN phase.
space:
  mle.learning_rate: {low: 4e-4, high: 6e-3, log: true}
  generator.dropout: {low: 0, high: 0.5}
  generator.width: [192, 256, 384, 512]
  generator.layers: {low: 1, high: 4}
early_stopping: {grace_epochs: 2}
