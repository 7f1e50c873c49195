"""The NumPy twin: slow and exact."""
