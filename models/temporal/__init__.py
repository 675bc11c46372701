"""Temporal networks over the time steps of a surgery."""
