"""Runs PoCL's machine code on the caller's thread and on worker threads."""
