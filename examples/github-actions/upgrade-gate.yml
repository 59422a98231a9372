# Copy to .github/workflows/. On a pull request that changes requirements.txt, it runs train.py on the
# base branch's torch and on the new one, and fails if something is new for that program.
# Put your own command, and the address of your copy of torchrepro, in their places.
name: upgrade-gate

on:
  pull_request:
    paths: [requirements.txt]

permissions:
  contents: read

jobs:
  check:
    # A GPU runner is usually self-hosted: see the warning in nightly.yml before you name one.
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # The merge commit, whose first parent is the base branch.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install both stacks, and torchrepro beside them
        run: |
          git show HEAD^:requirements.txt > "$RUNNER_TEMP/old.txt"
          python -m venv "$RUNNER_TEMP/old"
          python -m venv "$RUNNER_TEMP/new"
          "$RUNNER_TEMP/old/bin/pip" install -r "$RUNNER_TEMP/old.txt"
          "$RUNNER_TEMP/new/bin/pip" install -r requirements.txt
          pip install "git+https://example.org/torchrepro.git"

      - name: Check the program on both
        run: >
          torchrepro check --python "$RUNNER_TEMP/old" --python "$RUNNER_TEMP/new"
          --steps 3 --markdown -- train.py >> "$GITHUB_STEP_SUMMARY"

      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: findings
          path: findings
          if-no-files-found: ignore
