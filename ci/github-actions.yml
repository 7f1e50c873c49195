# An example for a project that ships a twinfer backend. Copy it to .github/workflows/.
name: twinfer
on: [push, pull_request]

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Here twinfer is a folder or submodule of the project, whose backend is called `mine`.
      - run: pip install "./twinfer[test]" .
      - run: pytest --twinfer-backend mine -n auto
      - run: >
          twinfer check zoo:mobilenet_v2 --backend mine
          --baseline baseline.json --junit twinfer.xml --html twinfer.html
      - run: twinfer fuzz --backend mine --seconds 300 --jobs 4
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: twinfer
          path: twinfer.*ml
