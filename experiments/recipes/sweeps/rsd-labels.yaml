# The same search, with annotations as the input.
method: grid
metric: {name: final/val/time-lstm/mae_s, goal: minimize}
command: [lapsight, run, rsd-labels, "methods=[time-lstm]", "${args_no_hyphens}"]
parameters:
  time_lstm.hidden: {values: [16, 32, 64, 128]}
  time_lstm.dropout: {values: [0.0, 0.25, 0.5]}
