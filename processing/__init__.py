"""NumPy operations on frames, masks, timelines and covariates. They import no other package."""
