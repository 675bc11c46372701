# Naive, elapsed-median and PhaseInferred-GT, from annotations alone. Nothing is trained.
methods: [naive-mean, naive-median, elapsed-median, phase-gt-mean, phase-gt-median]
data:
  inputs: phases
