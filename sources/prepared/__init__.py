"""Validated and cached data sets, which are the input of DataModules and the pipeline."""
