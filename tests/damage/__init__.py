"""Seeded damage to the project's generated models. `python -m damage` runs the campaign."""
