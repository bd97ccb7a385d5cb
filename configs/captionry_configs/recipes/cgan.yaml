# A conditional GAN after Chen et al.: an additive merge LSTM, refined by SCST on an RNN discriminator and BLEU.
# With --set text.glove=FILE its words start from GloVe.
encoder: {name: timm/inception_v3.tv_in1k, grid: 1}
generator: {kind: rnn, image: merge, join: add, word_width: 300}
mle: {learning_rate: 5e-3}
discriminator: {kind: rnn, epochs: 2}
gan: {epochs: 3, lambda: 0.2, reward: bleu, baseline: greedy, learning_rate: 2e-4, discriminator_learning_rate: 2e-4}
decoding: {method: greedy}
