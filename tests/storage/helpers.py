from pathlib import Path

import numpy as np

from storage.disk.ublk.control import UblkUnusable, require_ublk
from storage.sectors import SECTOR, Delta


def random_delta(rng, total):
    """A mix of lone sectors, long runs, zeros and repeated contents."""
    chosen = np.zeros(total, bool)
    for _ in range(rng.integers(1, 8)):
        start = rng.integers(total)
        chosen[start : start + rng.choice([1, 1, 3, 17, 300, total])] = True
    sectors = np.flatnonzero(chosen)
    data = rng.integers(0, 256, (len(sectors), SECTOR), np.uint8)
    data[rng.random(len(sectors)) < rng.choice([0, 0.3, 1], p=[0.5, 0.4, 0.1])] = 0
    return Delta(sectors, data)


def applied(model, delta):
    result = bytearray(model)
    for sector, row in zip(delta.sectors.tolist(), delta.data, strict=True):
        result[sector * SECTOR : (sector + 1) * SECTOR] = row.tobytes()
    return result


def contents(volumes, volume):
    return volumes.read(volume, 0, volume.size // SECTOR).tobytes()


def disk_usage(store):
    return sum(path.lstat().st_size for path in store.path("").iterdir() if not path.is_symlink())


def ublk_obstacle():
    try:
        require_ublk()
    except UblkUnusable as error:
        return str(error)
    return None


def ublk_devices():
    return {path.name for path in Path("/dev").glob("ublk[bc][0-9]*")}
