"""Picks the Plan and the record for a run, and runs them."""
