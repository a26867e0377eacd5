site_name: jaxroll
strict: true
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - conventions.md
  - purejaxrl.md
  - environments.md
  - transforms.md
  - collecting.md
  - resets.md
  - host.md
  - targets.md
  - replay.md
  - agents.md
  - datasets.md
  - driver.md
  - logs.md
  - checkpoints.md
  - cloud.md
  - scaling.md
  - extending.md
  - sharp-edges.md
  - examples.md
  - performance.md
  - api.md
