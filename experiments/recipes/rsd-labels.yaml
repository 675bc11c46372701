# The baselines, and Time-LSTM and the forecast fed with annotations in the place of video.
methods: [naive-mean, naive-median, elapsed-median, phase-gt-mean, phase-gt-median, time-lstm, forecast]
data:
  inputs: annotations
time_lstm:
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
