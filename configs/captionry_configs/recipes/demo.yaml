# Small enough for `captionry demo`: a light encoder and a tiny decoder, through every phase.
encoder: {name: timm/resnet18.a1_in1k, grid: 2}
text: {max_length: 16}
generator: {width: 96, layers: 2}
mle: {epochs: 10, learning_rate: 3e-3, batch_size: 16}
discriminator: {epochs: 3, width: 64}
gan: {epochs: 2}
evaluation: {meteor: false}
