# Aksamentov et al. 2017, whole.
methods:
  - naive-mean
  - naive-median
  - elapsed-median
  - phase-gt-mean
  - phase-gt-median
  - phase-cnn
  - phase-lstm-mean
  - phase-lstm-median
  - time-lstm
split:
  diversity: sum
model:
  encoder: resnet152.tv_in1k
trainer:
  max_epochs: 300
cnn:
  batch_size: 48
  lr: 1e-4
