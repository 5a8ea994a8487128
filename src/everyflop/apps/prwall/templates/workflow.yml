# Written by `everyflop prwall init`.
name: prwall

on:
  schedule:
    - cron: "<< minute >> */6 * * *"
  push:
    paths: [<< config >>, << program >>, .github/workflows/prwall.yml]
  workflow_dispatch:

permissions: {}

concurrency:
  group: prwall

jobs:
  build:
    if: github.event_name != 'push' || github.ref_name == github.event.repository.default_branch
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: << "write" if readme else "read" >>
      pages: read
    env:
      WALL_USER: "<< login >>"
{% if readme %}
      WALL_README: "<< readme >>"
{% endif %}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install << dependencies >>
      - uses: actions/cache@v5
        with:
          path: .prwall-cache.json
          key: prwall-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: prwall-
      - id: pages
        uses: actions/configure-pages@v6
      - name: Build the wall
        env:
          GITHUB_TOKEN: ${{ github.token }}
          WALL_URL: ${{ steps.pages.outputs.base_url }}
        run: >-
          python << program >> prwall "@$WALL_USER" --out _prwall --config << config >>
          --cache .prwall-cache.json --api-url "$GITHUB_API_URL" --site-url "$WALL_URL"
{% if readme %}
          --readme "$WALL_README"
      - name: Commit the table
        run: |
          git diff --quiet -- "$WALL_README" && exit 0
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git commit -m "Update the table of pull requests" -- "$WALL_README"
          git push
{% endif %}
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _prwall

  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
