"""The training pipeline: the plan of a run, its detector and classifier stages, and its folds."""
