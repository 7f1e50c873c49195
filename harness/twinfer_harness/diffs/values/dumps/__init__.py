"""What only a dump needs, since the steps that made it cannot be seen."""
