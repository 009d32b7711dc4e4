# No W&B log.
defaults: [offline, _self_]
mode: disabled
