# Mun, Cho and Han's text-guided attention, with MiniLM in place of Skip-Thought.
encoder: {name: timm/vgg16.tv_in1k}
generator: {kind: text-guided}
mle: {learning_rate: 4e-3, scheduled_sampling: 0.25}
gan: {epochs: 0}
