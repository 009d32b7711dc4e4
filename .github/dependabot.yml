version: 2
updates:
  - package-ecosystem: pip
    directory: /
    schedule:
      interval: weekly
    # pyproject.toml has lower bounds and no lock file, so an update raises the bound.
    versioning-strategy: increase
    groups:
      python:
        patterns: ["*"]
        update-types: [minor, patch]
    ignore:
      # Later versions have no build for a V100 or a GTX 10xx, so these bounds are raised manually.
      - dependency-name: torch
      - dependency-name: torchvision
      # Hydra 1.3 accepts no later version.
      - dependency-name: omegaconf
        versions: [">=2.4"]

  - package-ecosystem: github-actions
    directory: /
    schedule:
      interval: weekly
    groups:
      actions:
        patterns: ["*"]
