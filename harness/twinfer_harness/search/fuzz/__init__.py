"""Seeded random networks and inputs, and campaigns that check a backend on them."""
