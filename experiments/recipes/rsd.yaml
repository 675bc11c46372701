# Our best remaining duration from video, with or without phase labels.
methods: [naive-mean, naive-median, elapsed-median, phase-gt-mean, phase-gt-median, forecast]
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
# Pictures may show that a surgery will be hard, so more of each one stays together.
forecast:
  splice: 0.5
  refill: 0
