# Czempiel et al. 2020: a ResNet-50, and two stages of causal convolutions.
task: phase
model:
  encoder: resnet50.tv_in1k
cnn:
  train_on: all
  batch_size: 64
  lr: 5e-4
  class_weighting: 1
  trainer: {max_epochs: 25}
phase:
  backbone: tecno
  hidden: 32
  layers: 8
  dropout: 0.5
  optimiser: adam
  lr: 5e-3
  weight_decay: 0
  schedule: constant
  batch_size: 1
  keep_best: true
  trainer: {max_epochs: 25, gradient_clip_val: 0}
  # None of our additions.
  probe_above: null
  steps: null
  windows: []
  clock: false
  stretch: 0
  splice: 0
  members: 1
  steadiness: null
