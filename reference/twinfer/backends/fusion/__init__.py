"""The component graph, and the walk that fuses it into groups of one kernel each."""
