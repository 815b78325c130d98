"""Which kernel envd runs on. Code asks only where gVisor lacks something that Linux has."""

import os
import sys

from envd.protocol import GVISOR_FOLDER

GVISOR = sys.argv[0].startswith(GVISOR_FOLDER)

IMAGE_DEVICE = os.stat(sys.argv[0]).st_dev if GVISOR else None
"""In gVisor, the device of each file that is still as the root image has it."""

LARGEST_READ_WHOLE = 16 << 30
"""gVisor tells neither where a file has holes nor whether a mapping has changed it. Up to this size, reading does."""
