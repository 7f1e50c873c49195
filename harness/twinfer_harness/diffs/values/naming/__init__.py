"""Names the undeclared arithmetic that explains a disagreement."""
