# The phase of a single frame.
task: phase
methods: [phase-cnn]
split:
  folds: 1
model:
  norm: batch
trainer:
  max_epochs: 12
cnn:
  batch_size: 32
  lr: 2e-3
  encoder_lr_scale: 0.5
  weight_decay: 0.05
  schedule: cosine
  patience: null
  keep_best: false
  class_weighting: 1
  augment: {scale: 0.6, rotation_deg: 15, brightness: 0.4, colour: 0.25, flip: true}
