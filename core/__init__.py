"""Records, errors, components, atomic writes, concurrency and the model manifest."""
