"""Times the kernels inside a replay, and attributes them."""

# Whether any profile is active. It is all that a run looks at otherwise, and the rest is not even imported.
is_on = False
