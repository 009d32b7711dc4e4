"""The local web app of `cois review`, for browsing a scores file and labeling a sample of it."""
