"""The typed config: schema, parsing, validation, hashing and serialization."""
