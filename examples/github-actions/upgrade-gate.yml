# Copy to .github/workflows/. On a pull request that changes the requirements, it runs train.py with the
# base branch's packages and with the new ones, and fails if something is new for that program.
# Put your own command, and the address of your copy of torchrepro, in their places.
name: upgrade-gate

# A required check that `paths:` skips would stay pending, so a job looks at the changes instead.
on: pull_request

permissions:
  contents: read

jobs:
  changes:
    runs-on: ubuntu-latest
    outputs:
      requirements: ${{ steps.diff.outputs.requirements }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # The merge commit, whose first parent is the base branch.
      - id: diff
        # requirements.txt may include other files.
        run: git diff --quiet HEAD^ HEAD -- '*.txt' || echo requirements=changed >> "$GITHUB_OUTPUT"

  check:
    needs: changes
    # A skipped job counts as passed, so it also runs if the one above has failed.
    if: ${{ !cancelled() && (needs.changes.result != 'success' || needs.changes.outputs.requirements) }}
    # A GPU runner is usually self-hosted: see the warning in nightly.yml before you name one.
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install both stacks, and torchrepro beside them
        # pip finds included files beside the one that names them, so the whole base is checked out.
        # Its cache would not fit on the runner's disk beside two CUDA builds of torch.
        run: |
          git worktree add --detach "$RUNNER_TEMP/base" HEAD^
          python -m venv "$RUNNER_TEMP/old"
          python -m venv "$RUNNER_TEMP/new"
          "$RUNNER_TEMP/old/bin/pip" install --no-cache-dir -r "$RUNNER_TEMP/base/requirements.txt"
          "$RUNNER_TEMP/new/bin/pip" install --no-cache-dir -r requirements.txt
          pip install --no-cache-dir "git+https://example.org/torchrepro.git"

      - name: Check the program on both
        # Ubuntu restricts user namespaces, and a checkout is small enough to copy.
        run: >
          torchrepro check --python "$RUNNER_TEMP/old" --python "$RUNNER_TEMP/new" --copy-folder
          --steps 3 --markdown -- train.py >> "$GITHUB_STEP_SUMMARY"

      - if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: findings
          path: findings
          if-no-files-found: ignore
