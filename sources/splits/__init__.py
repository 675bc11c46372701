"""Assignment of surgeries to training, validation and test subsets."""
