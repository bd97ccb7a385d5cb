seed: 0
workers: null
precision: float32
checkpoint_seconds: 120
data:
  seed: 0
  holdout_share: 0.1
  holdout_max: 5000
  max_unusable_share: 0.05
encoder:
  name: google/siglip-base-patch16-224
  revision: null
  grid: 4
  precision: auto
text:
  min_count: 2
  max_words: 20000
  max_length: 12
generator:
  kind: transformer
  width: 16
  layers: 1
  heads: 4
  dropout: 0.1
  feature_dropout: 0.2
mle:
  epochs: 60
  batch_size: 11
  learning_rate: 0.01
  warmup: 0.05
  weight_decay: 0.1
  max_grad_norm: 1.0
  captions_per_image: 5
discriminator:
  epochs: 2
  batch_size: 11
  learning_rate: 0.002
  warmup: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  width: 16
  dropout: 0.1
gan:
  epochs: 0
  batch_size: 11
  learning_rate: 0.001
  warmup: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  lambda: 0.2
  reward: cider
  baseline: mean
  samples: 5
  discriminator_learning_rate: 0.0002
  discriminator_every: 1
decoding:
  method: beam
  beam_size: 3
  length_penalty: 0.7
  temperature: 1.0
  seed: 0
evaluation:
  test: true
  meteor: false
