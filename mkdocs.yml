site_name: plfed
site_description: Personalized federated learning on Lightning
strict: true
use_directory_urls: false  # So that the pages also open from a folder.
exclude_docs: hooks.py

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [navigation.sections, content.code.copy]

nav:
  - Start:
      - Home: index.md
      - Tutorial: tutorial.md
      - your-own-model.md
  - Guides:
      - runs.md
      - comparing.md
      - using-models.md
      - pretrained.md
      - unlike-models.md
      - privacy.md
      - cluster.md
      - sites.md
      - your-own-algorithm.md
  - Reference:
      - algorithms.md
      - data.md
      - tables.md
      - models.md
      - scores.md
      - api.md
      - upgrading.md
  - Results:
      - results.md
      - leaderboard.md
      - performance.md
  - Development:
      - architecture.md
      - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # A subclass documents the arguments that it passes on as **kwargs.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: public
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
