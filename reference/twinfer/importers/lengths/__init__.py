"""One import for many lengths: `following` keeps them as formulas, and `padding` gives them room."""
