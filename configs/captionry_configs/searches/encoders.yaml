# The classic encoders against the optimisers. Each encoder's features are extracted once, before the first trial.
space:
  encoder.name: [timm/vgg16.tv_in1k, timm/resnet50.a1_in1k, timm/densenet121.tv_in1k, timm/inception_v3.tv_in1k]
  mle.optimizer: [adam, nadam, rmsprop, sgd]
sampler: grid
early_stopping: {grace_epochs: 2}
