# Tanti, Gatt and Camilleri's merge model. One setting each changes where the image enters (generator.image), the cell
# (generator.cell), the encoder (encoder.name) and the optimiser (mle.optimizer).
encoder: {name: timm/vgg16.tv_in1k}
generator: {kind: rnn, image: merge, join: concatenate}
mle: {learning_rate: 4e-3}
gan: {epochs: 0}
