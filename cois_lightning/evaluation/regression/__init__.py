"""Linear and logistic regression on predicted labels, corrected by PPI++."""
