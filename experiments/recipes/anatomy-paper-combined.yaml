# Kolbinger et al. 2023: a shared ResNet-50 and one DeepLabV3 decoder for each structure.
task: anatomy
data:
  size: [512, 640]
  crop: false
  multilabel: false
split:
  folds: 1
model:
  encoder: resnet50.coco
trainer:
  max_epochs: 100
  gradient_clip_val: 0
seg:
  decoder: deeplab
  exclusion: false
  weak_labels: false
  class_weighting: 1
  dice: 0
  batch_size: 16
  lr: 1e-4
  weight_decay: 0.1
  schedule: step
  patience: null
  score_at: input
  tidy: false
