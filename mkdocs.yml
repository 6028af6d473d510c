# `make docs` builds the site in site/. Paths are the repository's, so that links work there too; see tools/site.py.
site_name: trl-ext
strict: true
hooks: [tools/site.py]
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [pymdownx.superfences]
nav:
  - README.md
  - Using:
      - docs/recipes.md
      - docs/data.md
      - docs/check.md
      - docs/diagnose.md
      - docs/rewards.md
      - docs/critics.md
      - docs/agents.md
      - docs/comparing.md
      - docs/checkpoints.md
      - docs/scaling.md
  - Methods:
      - docs/methods.md
      - plugins/advantages/README.md
      - plugins/agents/README.md
      - plugins/critique/README.md
      - plugins/curriculum/README.md
      - plugins/edge/README.md
      - plugins/entropy/README.md
      - plugins/guidance/README.md
      - plugins/judges/README.md
      - plugins/objectives/README.md
      - plugins/replay/README.md
      - plugins/teachers/README.md
  - Figures:
      - docs/results.md
      - docs/performance.md
      - benchmarks/results/README.md
      - benchmarks/README.md
  - Extending:
      - docs/tutorial.md
      - docs/plugins.md
      - docs/porting.md
      - docs/hooks.md
      - docs/api.md
  - Contributing:
      - docs/architecture.md
      - docs/testing.md
  - CHANGELOG.md
