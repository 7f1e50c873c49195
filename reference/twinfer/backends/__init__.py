"""What a backend implements, the types of a plan, and how a backend is found."""
