site_name: memgauge
site_description: Records and explains the memory of PyTorch training
strict: true
theme:
  name: material
  # The site needs no connection.
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            docstring_style: null
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - Problems:
      - out-of-memory.md
      - causes.md
      - leaks.md
      - garbage-collection.md
      - many-ranks.md
  - Without a GPU:
      - dry-run.md
      - make-it-fit.md
      - dry-run-ranks.md
      - dry-run-accuracy.md
  - Recording and looking:
      - recording.md
      - monitoring.md
      - watching-a-job.md
      - viewer.md
      - shapes-and-layers.md
      - comparing-runs.md
  - Recipes:
      - ci.md
      - slurm.md
      - notebooks.md
      - replacing-other-tools.md
      - checking-a-gpu.md
  - Reference:
      - reference.md
      - python-api.md
      - glossary.md
      - capture-format.md
      - benchmarks.md
  - Contributing:
      - architecture.md
      - development.md
