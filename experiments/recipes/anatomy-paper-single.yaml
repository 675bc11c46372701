# Kolbinger et al. 2023: one DeepLabV3 for each structure.
base: anatomy-paper-combined
seg:
  per_class: true
