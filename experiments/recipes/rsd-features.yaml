# The paper's whole table and the forecast, from your own features.
base: rsd-labels
methods:
  - naive-mean
  - naive-median
  - elapsed-median
  - phase-gt-mean
  - phase-gt-median
  - phase-lstm-mean
  - phase-lstm-median
  - time-lstm
  - forecast
data:
  inputs: features
phase_lstm:
  hidden: 32
  steps: 100
  clock: true
  stretch: 0.3
  splice: 0.5
  schedule: cosine
  patience: null
  keep_best: false
  batch_size: 8
  lr: 1e-2
