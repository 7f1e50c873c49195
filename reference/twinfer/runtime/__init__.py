"""Loads a plan and executes it: working memory, bindings and threads."""
