root: README
subtrees:
  - caption: Notebooks
    entries:
      - glob: notebooks/*
  - caption: Manual
    entries:
      - file: docs/installing
      - file: docs/usage
      - file: docs/method
      - file: docs/successors
      - file: docs/reproducing
      - file: docs/your-data
      - file: docs/figures
      - file: docs/own-method
      - file: docs/models
      - file: docs/adding-a-model
      - file: docs/run-format
      - file: docs/speed
      - file: docs/demo
      - file: docs/architecture
      - file: docs/api
      - file: data/README
      - file: CHANGELOG
