# Publishes the wheel, the single files and the image for a tag.
# This workflow is linted, but has never been run.
#
# It needs a trusted publisher on PyPI, the variables REGISTRY, REGISTRY_USER and IMAGE, and the
# secret REGISTRY_TOKEN.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    container: debian:12
    steps:
      - run: |
          apt-get update
          apt-get install -y --no-install-recommends ca-certificates git make python3-venv \
            gcc libc6-dev gcc-aarch64-linux-gnu
      - uses: actions/checkout@v4
      - run: make binary
      - name: The tag is the version
        run: test "$(dist/tfinit --version)" = "tfinit ${GITHUB_REF_NAME#v}"
      - run: |
          rm dist/tfinit
          .venv/bin/pip wheel --no-deps --no-build-isolation --wheel-dir dist/wheel .
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist}
  publish:
    needs: build
    runs-on: ubuntu-latest
    environment: release
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {name: dist, path: dist}
      - uses: pypa/gh-action-pypi-publish@release/v1
        with: {packages-dir: dist/wheel}
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag dist/tfinit-linux-* dist/{CONTENTS,NOTICES,SHA256SUMS} dist/wheel/*.whl
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ vars.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_TOKEN }}
      - run: >-
          docker buildx build --push --platform linux/amd64,linux/arm64
          --file binary/Dockerfile --tag "$IMAGE:${GITHUB_REF_NAME#v}" dist
        env:
          IMAGE: ${{ vars.IMAGE }}
