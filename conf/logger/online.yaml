# Sends metrics and a few test images to W&B.
defaults: [offline, _self_]
mode: online
