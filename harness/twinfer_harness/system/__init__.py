"""What the harness needs of the machine: child processes, files and printable text."""
