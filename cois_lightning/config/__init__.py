"""The schema of a run's configuration, and instantiation of objects from it."""
