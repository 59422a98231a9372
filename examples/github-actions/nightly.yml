# Copy to .github/workflows/ in a fork of torchrepro, and set Pages' source to "GitHub Actions".
# In another repository, install torchrepro from your clone or wheel in place of `pip install .`.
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
    runs-on: ubuntu-latest # For the CUDA modes, name a GPU runner and add --require-cuda.
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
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
        uses: actions/configure-pages@v5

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

      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
      - id: deploy
        uses: actions/deploy-pages@v4

      - name: Fail unless the night was clean
        if: steps.nightly.outcome != 'success'
        run: exit 1
