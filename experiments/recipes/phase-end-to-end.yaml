# Online phase recognition, with the encoder trained through the LSTM (Rivoir et al.).
task: phase
data:
  size: [216, 384]
model:
  encoder: convnext_tiny.in12k_ft_in1k
  frozen_stages: 3
cnn:
  clip_length: 256
  batch_size: 1
  lr: 1e-4
  weight_decay: 0.01
  trainer: {max_epochs: 50}
phase:
  hidden: 512
  dropout: 0
  clock: false
