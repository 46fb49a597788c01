"""The Plan, its file format and the disk cache."""
