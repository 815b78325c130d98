import os
from collections import Counter

import pytest

from tests.reliability.soak import Soak

# `make soak` asks for more kills, and for other seeds.
KILLS, SEED = int(os.environ.get("SOAK_KILLS", 6)), int(os.environ.get("SOAK_SEED", 1))


@pytest.mark.slow
@pytest.mark.timeout(300 * KILLS)
def test_random_kills_under_load_lose_nothing_acknowledged(server, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    soak, victims = Soak(server, SEED), Counter()
    for number in range(1, KILLS + 1):
        victims[victim := soak.round()] += 1
        print(f"kill {number} of {KILLS}, seed {SEED}: {victim}; {len(soak.known)} nodes stand")
    soak.finish()
    print(f"{dict(victims)}; {soak.acknowledged} nodes acknowledged, {soak.interrupted} calls cut short")
    assert soak.acknowledged >= KILLS and not list(temporary.iterdir())
