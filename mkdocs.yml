site_name: jaxroll
strict: true
theme:
  name: material
  font: false
extra_css: [wide.css]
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
            docstring_options: # Otherwise each line of a "Returns:" becomes a value of its own.
              returns_multiple_items: false
              returns_named_value: false
nav:
  - index.md
  - conventions.md
  - purejaxrl.md
  - environments.md
  - transforms.md
  - collecting.md
  - networks.md
  - memory.md
  - resets.md
  - host.md
  - targets.md
  - replay.md
  - agents.md
  - search.md
  - populations.md
  - datasets.md
  - driver.md
  - logs.md
  - compare.md
  - video.md
  - checkpoints.md
  - cloud.md
  - scaling.md
  - extending.md
  - sharp-edges.md
  - examples.md
  - speed.md
  - performance.md
  - api.md
validation: # Strict mode fails on warnings, and these are only notes by default.
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
