# For COCO on GPUs. Not yet measured: the sizes and rates are usual ones for that data, and a start for `captionry tune`.
encoder: {name: google/siglip-so400m-patch14-384, grid: 9}
generator: {width: 512, layers: 6, heads: 8, feature_dropout: 0.1}
mle: {epochs: 15, batch_size: 128, learning_rate: 5e-4}
discriminator: {epochs: 2, batch_size: 128, width: 512, learning_rate: 1e-3}
gan: {epochs: 10, batch_size: 128, learning_rate: 2e-5, discriminator_learning_rate: 5e-5}
