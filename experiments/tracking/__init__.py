"""W&B logging and dashboards."""
