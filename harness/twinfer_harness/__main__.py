"""`python -m twinfer_harness` is the `twinfer` command."""

from twinfer_harness.cli import main

if __name__ == "__main__":
    main()
