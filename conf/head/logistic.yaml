# Logistic regression, with its penalty selected on inner folds.
_target_: cois_lightning.models.heads.logistic.LogisticRegression
_partial_: true
votes: false  # true: the target is the fraction of raters who chose each class
order: false  # true: ordered classes mostly share one weight direction
