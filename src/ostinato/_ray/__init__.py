"""Batch inference on Ray Data, and a Ray Serve deployment."""
