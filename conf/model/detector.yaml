# The detector stage alone.
name: detector
