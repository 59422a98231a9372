# Copy to .github/workflows/ in your copy of torchrepro, and set Pages' source to "GitHub Actions".
# In another repository, install torchrepro from your clone or wheel in place of `pip install .`.
#
# Attach a self-hosted runner only to a private repository that does not run workflows from fork pull
# requests. A pull request can change any workflow, so in a public one anybody's fork could run its
# code on that machine. A fork of a public repository is public: push your clone to a new one.
# In a private repository Pages needs a paid plan, and its site is still public, except with access
# control on GitHub Enterprise Cloud.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: write
  pages: write
  id-token: write

concurrency:
  group: nightly

jobs:
  nightly:
    # A trigger that is added later, such as pull_request, must not start this job.
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest # For the CUDA modes, name a GPU runner and add --require-cuda.
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - name: Refuse a self-hosted runner in a public repository
        if: runner.environment == 'self-hosted' && !github.event.repository.private
        run: |
          echo "::error::Forks can run code on this runner. Use it only in a private repository."
          exit 1
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install .

      - name: Fetch earlier nights from the results branch
        run: |
          if git ls-remote --exit-code --heads origin nightly-results; then
            git fetch --depth=1 origin nightly-results:nightly-results
            git worktree add history nightly-results
          else
            git worktree add --detach history
            git -C history switch --orphan nightly-results
          fi

      - id: pages
        uses: actions/configure-pages@v6

      - id: nightly
        continue-on-error: true # A red night is published too, and fails the last step.
        env:
          SITE: ${{ steps.pages.outputs.base_url }}
        run: torchrepro nightly --env torch-latest -n auto --results history --url "$SITE"

      - name: Keep tonight's results
        working-directory: history
        run: |
          git add --all
          git -c user.name=nightly -c user.email=nightly@example.org commit -m "Add a night"
          git push origin nightly-results

      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - id: deploy
        uses: actions/deploy-pages@v5

      - name: Fail unless the night was clean
        if: steps.nightly.outcome != 'success'
        run: exit 1
