name: Upstream releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

# It runs releases that nobody has read yet, so it gets no secret and can write nothing.
permissions:
  contents: read

jobs:
  review:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: "1" # two builds of torch nearly fill the disk
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # Axolotl's source needs it
      - run: pip install -q -e ".[test]"
      - name: Review newer releases
        shell: bash # with pipefail
        run: python -m benchmarks.upstream | tee report.txt
      - name: Show the report
        if: ${{ !cancelled() }}
        run: sed 's/^/    /' report.txt >> "$GITHUB_STEP_SUMMARY"
