# For .github/workflows/ in a repository that has tscompile.toml, its lock file, and tscompile as a submodule.
name: models
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read
  packages: write

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true

      - uses: ./tscompile
        with:
          recipe: tscompile.toml
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}

      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: dist/

      - name: Publish
        if: github.event_name == 'push'
        shell: bash
        env:
          REGISTRY: ghcr.io
          PASSWORD: ${{ github.token }}
        run: |
          skopeo login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$PASSWORD"
          for image in dist/*.oci.tar; do
            skopeo copy "oci-archive:$image" "docker://$REGISTRY/${GITHUB_REPOSITORY,,}:$(basename "$image" .oci.tar | tr + _)"
          done
