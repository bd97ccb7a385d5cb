init: null
seed: 0
members: 2
workers: 1
precision: float32
checkpoint_seconds: 120
data:
  format: null
  image_column: null
  caption_column: null
  split_column: null
  group_column: null
  seed: 0
  holdout_share: 0.1
  holdout_max: 5000
  max_unusable_share: 0.05
encoder:
  name: google/siglip-base-patch16-224
  revision: null
  grid: 4
  precision: auto
  resize: null
  views: 1
text:
  vocabulary: words
  min_count: 2
  max_words: 20000
  max_length: 12
  glove: null
  freeze_glove: false
  require_glove: false
generator:
  kind: transformer
  width: 16
  layers: 1
  heads: 4
  dropout: 0.1
  feature_dropout: 0.2
  cell_dropout: 0.0
attributes:
  epochs: 10
  batch_size: 128
  learning_rate: 0.001
  warmup: 0.05
  weight_decay: 1.0
  max_grad_norm: 1.0
  dropout: 0.5
mle:
  epochs: 12
  batch_size: 11
  learning_rate: 0.02
  warmup: 0.05
  weight_decay: 0.1
  max_grad_norm: 1.0
  captions_per_image: 5
  optimizer: adam
  scheduled_sampling: 0.0
  scheduled_sampling_start: 0.7
discriminator:
  epochs: 2
  batch_size: 11
  learning_rate: 0.002
  warmup: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  kind: rnn
  width: 8
  dropout: 0.1
gan:
  epochs: 0
  batch_size: 11
  learning_rate: 0.001
  warmup: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  lambda: 0.1
  reward: cider
  baseline: mean
  samples: 5
  discriminator_learning_rate: 0.0005
  discriminator_every: 1
decoding:
  method: beam
  beam_size: 3
  length_penalty: 0.7
  temperature: 1.0
  seed: 0
  rerank: false
validation:
  max_images: 5000
  every_steps: null
evaluation:
  test: true
  meteor: false
  retrieval: false
  retrieval_model: google/siglip-base-patch16-224
