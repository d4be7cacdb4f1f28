# Builds, verifies and pushes on a runner without a GPU. Copy it to .github/workflows/ in a repository that
# holds torchcrate.yaml, and set the repository variable TORCHCRATE_URL to torchcrate's git URL and commit.
name: image

on:
  push:
    branches: [main]

permissions:
  contents: read
  packages: write

jobs:
  push:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      # A first CUDA build needs more disk than a standard runner promises; see docs/performance.md.
      - name: Free disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup

      - name: Install torchcrate
        env:
          URL: ${{ vars.TORCHCRATE_URL }}
        run: pip install "torchcrate @ git+$URL"

      - name: Log in
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"

      - name: Build, verify and push
        run: torchcrate push --registry "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_STEP_SUMMARY"
