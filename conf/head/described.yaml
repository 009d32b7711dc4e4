# Logistic regression, initialized from text prompts.
_target_: cois_lightning.models.heads.prompt_logistic.PromptPriorLogistic
_partial_: true
weights: ${encoder.weights}
descriptions: {}  # custom prompts: +head.descriptions.calm='a quiet lake'
votes: true
order: true
