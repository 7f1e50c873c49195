"""The three diffs: values, map states and the memory plan. `check.py` runs them."""
