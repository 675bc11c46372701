# The time until each tool and phase, from video, features or annotations.
task: anticipation
model:
  encoder: convnext_tiny.in12k_ft_in1k
cnn:
  every_s: 8
  batch_size: 64
  lr: 5e-4
  encoder_lr_scale: 0.2
  weight_decay: 0.05
  schedule: cosine
  augment: {scale: 0.3, rotation_deg: 15, colour: 0.08}
  trainer: {max_epochs: 10}
anticipation:
  trainer: {max_epochs: 300, check_val_every_n_epoch: 10}
