site_name: Privarena
use_directory_urls: false # so that the site opens from a folder
theme:
  name: readthedocs
  highlightjs: false # which would be fetched from the network
validation:
  omitted_files: warn
  anchors: warn
extra_css: [site.css]
hooks: [scripts/site_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            separate_signature: true
            show_source: false
            show_signature_annotations: true
            merge_init_into_class: true
            extensions: [scripts/site_docstrings.py]
            filters: public
nav:
  - index.md
  - Learn: [tutorial-loop.md, tutorial-table.md, tutorial-audit.md, concepts.md]
  - Train: [steps.md, engine.md, patterns.md, opacus.md, loops.md, finetuning.md, tuning.md, guarantee.md, accounting.md]
  - Compare: [runs.md, tables.md, report.md, own.md, existing.md, audits.md]
  - Other data: [synthetic.md, teachers.md, text.md, memorization.md, graphs.md, nodes.md]
  - Reference: [api.md, formats.md, benchmarks.md, architecture.md]
