# Our fastest segmentation: MobileNetV3 and a light decoder.
task: anatomy
data:
  size: [512, 640]
split:
  folds: 1
model:
  encoder: mobilenetv3_large_100.ra_in1k
trainer:
  max_epochs: 20
seg:
  stride: 8
  presence: 0.2
  batch_size: 8
  lr: 1e-3
  encoder_lr_scale: 0.3
  weight_decay: 0.05
  schedule: cosine
  averaging: 0.2
  # The IoU ignores images without the class, so its best epoch is early and has more false alarms.
  keep_best: false
  augment: {scale: 0.3, rotation_deg: 15, brightness: 0.25, colour: 0.08}
