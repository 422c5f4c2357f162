# Copy this to .github/workflows/ in your own repository, and set MODELS.
# Set the repository variable REJECTBENCH_URL to where you cloned rejectbench from, with @COMMIT to pin it.
# Make the baseline once, and commit it:  rejectbench run --models mine.py:build --no-evidence --no-count-transfers --out baseline
name: Robustness

on: pull_request

permissions:
  contents: read

env:
  MODELS: mine.py:build
  REJECTBENCH_URL: ${{ vars.REJECTBENCH_URL }}

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # The baseline comes from the target branch, so that a pull request can't pass by replacing it.
      - uses: actions/checkout@v7
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: target-branch
          sparse-checkout: baseline
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
      - run: pip install "git+$REJECTBENCH_URL"
      - run: rejectbench run --models "$MODELS" --no-evidence
      - name: Compare with the baseline
        shell: bash
        run: rejectbench compare target-branch/baseline rejectbench-out 2>&1 | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: results
          path: rejectbench-out
