"""The two ways in which a compiled kernel gets its arguments and is queued."""
