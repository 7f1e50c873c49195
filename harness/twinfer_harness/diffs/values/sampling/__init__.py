"""Where bounds give out, measures the rounding: honest runs are imitated, and set beside a dump."""
