# Gao et al. 2021 (Trans-SVNet): TeCNO, and a causal transformer over its last 30 outputs.
base: phase-tecno
phase:
  backbone: transsvnet
