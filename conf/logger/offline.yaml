# An offline W&B log in the run directory. Nothing is uploaded. The default.
mode: offline
project: cois
entity: null
group: null
name: null  # by default the name of the run directory
