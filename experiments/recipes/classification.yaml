# Binary labels of each frame, from labels.csv.
task: classification
data:
  labels: table
model:
  encoder: convnext_tiny.in12k_ft_in1k
cnn:
  batch_size: 32
  lr: 5e-4
  encoder_lr_scale: 0.2
  weight_decay: 0.05
  schedule: cosine
  augment: {scale: 0.3, rotation_deg: 15, colour: 0.08}
  trainer: {max_epochs: 10}
