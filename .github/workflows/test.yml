name: Test against the latest ComfyUI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest}
          - {os: windows-latest, msvc: true}
          # As most users have it: no compiler on the PATH, and the locale's encoding.
          - {os: windows-latest}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    env:
      COMFYUI_PATH: ${{ github.workspace }}/ComfyUI
      PYTHONUTF8: ${{ matrix.msvc && '1' || '0' }}
    steps:
      - uses: actions/checkout@v4
        with:
          path: quickstep
      - id: release
        run: echo "tag=$(gh release view --repo Comfy-Org/ComfyUI --json tagName --jq .tagName)" >> "$GITHUB_OUTPUT"
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: actions/checkout@v4
        with:
          repository: Comfy-Org/ComfyUI
          ref: ${{ steps.release.outputs.tag }}
          path: ComfyUI
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: ilammy/msvc-dev-cmd@v1
        if: matrix.msvc
      - name: Install
        run: |
          pip install torch torchvision torchaudio --index-url https://download.pytorch.org/whl/cpu
          pip install -r ComfyUI/requirements.txt -r quickstep/requirements.txt -r quickstep/tools/requirements.txt
          pip install --no-deps spaces torchao
          playwright install chromium
      - name: Test
        run: pytest
        working-directory: quickstep
