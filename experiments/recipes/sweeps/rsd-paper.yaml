# The paper's search, over Time-LSTM's hidden size and dropout. The CNN is trained once.
method: grid
metric: {name: final/val/time-lstm/mae_s, goal: minimize}
command: [lapsight, run, rsd-paper, "methods=[time-lstm]", "${args_no_hyphens}"]
parameters:
  time_lstm.hidden: {values: [64, 128, 256, 512]}
  time_lstm.dropout: {values: [0.0, 0.25, 0.5]}
