site_name: kgtrain
strict: true
use_directory_urls: false  # so that the built pages also open from a folder
theme:
  name: readthedocs
  highlightjs: false  # which would come from another site
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Getting started: [installing.md, tutorial.md, glossary.md]
  - Guides:
      - data.md
      - types.md
      - splits.md
      - audit.md
      - training.md
      - resuming.md
      - updating.md
      - text.md
      - predict.md
      - queries.md
      - serving.md
      - export.md
      - python.md
      - evaluation.md
      - comparing.md
      - reranking.md
      - memory.md
      - report.md
      - disk.md
      - gpus.md
      - sharding.md
      - launchers.md
      - dglke.md
  - Reference:
      - flags.md
      - api.md
      - models.md
      - recipes.md
      - run-folder.md
      - events.md
      - outputs.md
      - methods.md
      - benchmarks.md
  - Design: [architecture.md, design.md, contributing.md]
