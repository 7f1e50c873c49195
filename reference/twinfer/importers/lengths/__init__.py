"""One import for many lengths: `following` keeps them as formulas, `padding` gives them room."""
