# The four examples in one run.
base: rsd
methods: [elapsed-median, time-lstm]
data:
  format: json_format:JsonLabels
time_lstm:
  backbone: {name: "gru_backbone:GRU", args: {bias: false}}
  loss: {name: "cautious_loss:CautiousError", args: {penalty: 3}}
callbacks:
  timer: epoch_timer:EpochTimer
