"""From a network to a plan. `pipeline.py` lists the stages."""
