# One job on each of this node's GPUs.
defaults: [joblib, _self_]
batch_size: "1"
