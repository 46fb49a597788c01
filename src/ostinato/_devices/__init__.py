"""Memory, launching and recording, per device."""
