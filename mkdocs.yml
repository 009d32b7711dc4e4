# The manual as a site. `make docs` builds it into site/ with Zensical.
site_name: COIS
site_description: Visual sentiment analysis with PyTorch Lightning
use_directory_urls: false

theme:
  font: false  # no request to a font service
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false

nav:
  - index.md
  - install.md
  - Tutorials: [posts.md, train.md, reproduce.md, extending.md, lightning.md]
  - Guides:
      - predict.md
      - tables.md
      - explain.md
      - review.md
      - embeddings.md
      - summarize.md
      - regress.md
      - own-data.md
      - configuration.md
      - finetune.md
      - search.md
      - reports.md
      - sharing.md
      - clusters.md
      - faults.md
  - Reference:
      - api.md
      - glossary.md
      - methods.md
      - concept-baselines.md
      - data.md
      - results.md
      - performance.md
      - model-card.md
      - architecture.md
      - references.md
