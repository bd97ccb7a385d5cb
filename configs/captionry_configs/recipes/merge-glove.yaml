# A merge model on InceptionV3 whose words start from GloVe. Name your file with --set text.glove=FILE.
encoder: {name: timm/inception_v3.tv_in1k, grid: 1}
text: {min_count: 11, require_glove: true, freeze_glove: true}
generator: {kind: rnn, image: merge, join: add, word_width: 300}
mle: {learning_rate: 5e-3}
gan: {epochs: 0}
