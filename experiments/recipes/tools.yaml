# The tools that are present in each frame, from Cholec80's tool files.
base: classification
data:
  labels: tools
cnn:
  every_s: 8
  batch_size: 64
