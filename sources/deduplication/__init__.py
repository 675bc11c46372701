"""Detection of one surgery under two names."""
