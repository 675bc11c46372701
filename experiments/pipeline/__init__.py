"""Task-independent infrastructure: stages, distributed training and the run directory."""
