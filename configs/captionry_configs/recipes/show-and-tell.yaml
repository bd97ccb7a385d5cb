# Vinyals et al.'s model: the image is the first input of an LSTM. Training goes through crops of a larger picture.
encoder: {name: timm/resnet152.a1_in1k, grid: 1, resize: 250, views: 2}
generator: {kind: rnn, image: pre-inject, width: 512, word_width: 256, layers: 2}
mle: {epochs: 6, learning_rate: 3e-3}
gan: {epochs: 0}
