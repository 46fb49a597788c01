"""What this process runs on."""

import platform
import sys

SYSTEM = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux")

# Windows names the processor even to a process that it emulates, so there it is Python's build that tells.
_MACHINE = sys.version.rpartition("(")[2].partition(")")[0] if SYSTEM == "windows" else platform.machine()
_FAMILIES = {"amd64": "x86_64", "arm64": "aarch64"}

FAMILY = _FAMILIES.get(_MACHINE.lower(), _MACHINE) if sys.maxsize > 2**32 else f"{_MACHINE} with 32-bit addresses"
