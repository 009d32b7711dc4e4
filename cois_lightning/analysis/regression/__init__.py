"""The regression behind `cois regress`: its formula, covariates, checks and output files."""
