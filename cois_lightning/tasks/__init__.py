"""The LightningModules and their losses."""
