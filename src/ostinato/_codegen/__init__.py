"""A code generator per device."""
