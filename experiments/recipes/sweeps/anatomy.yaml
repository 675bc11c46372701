# Learning rates and the balance of the loss.
method: bayes
run_cap: 20
metric: {name: final/val/iou, goal: maximize}
command: [lapsight, run, anatomy, "${args_no_hyphens}"]
parameters:
  seg.lr: {distribution: log_uniform_values, min: 0.0002, max: 0.003}
  seg.encoder_lr_scale: {distribution: log_uniform_values, min: 0.02, max: 0.5}
  seg.class_weighting: {min: 0.0, max: 0.5}
  seg.dice: {values: [0.5, 1.0, 2.0]}
