"""Two inference runtimes behind one set of interfaces."""
