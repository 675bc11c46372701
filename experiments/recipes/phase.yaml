# Our best online phase recognition, from video or features.
task: phase
model:
  encoder: convnext_tiny.in12k_ft_in1k
cnn:
  train_on: all
  frozen_below: 12
  every_s: 8
  batch_size: 64
  lr: 5e-4
  encoder_lr_scale: 0.2
  weight_decay: 0.05
  schedule: cosine
  augment: {scale: 0.3, rotation_deg: 15, colour: 0.08}
  trainer: {max_epochs: 10}
phase:
  trainer: {max_epochs: 80}
