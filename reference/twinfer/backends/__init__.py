"""The interface of a backend, and how one is found."""
