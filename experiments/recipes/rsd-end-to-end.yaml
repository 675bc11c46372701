# The forecast of the remaining duration, with the encoder trained through the LSTM.
methods: [naive-mean, naive-median, elapsed-median, phase-gt-mean, phase-gt-median, forecast]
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
forecast:
  hidden: 512
  dropout: 0
