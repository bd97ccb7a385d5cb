# The conditional GAN with the CNN discriminator, and CIDEr-D beside it in the reward.
extends: cgan
discriminator: {kind: cnn}
gan: {lambda: 0.3, reward: cider}
