# Our best segmentation: ConvNeXt-T and a light decoder.
base: anatomy-realtime
model:
  encoder: convnext_tiny.in12k_ft_in1k
seg:
  stride: 4
  encoder_lr_scale: 0.15
