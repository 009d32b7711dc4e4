"""Class prevalence estimates from model scores and a random sample of labels, and their output."""
