"""From an optimised network to steps, a memory plan and execution."""
