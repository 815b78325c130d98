import json
import platform
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ValidationError

from storage.maps import Volume
from treesearch.worker import base_template
from vmm import cpuid, x86
from vmm.compatibility import Compatibility, incompatibility
from vmm.machine import BootFiles, MachineConfig
from vmm.manifest import Manifest

RELEASED = {"monitor": "firecracker", "version": "1.12.1", "accelerator": "kvm", "architecture": "x86_64"}
RELEASED |= {"cpu": "EPYC (family 25, model 1)", "tsc_khz": 2_450_000}
PLAIN, WITH_AVX = "1", "11001"
HOST = Compatibility(**RELEASED, features=WITH_AVX, kernel="6.8")


def manifest(compatibility):
    return Manifest(
        machine_config=MachineConfig(), compatibility=compatibility, state="", memory=Volume(1), disk=Volume(1), boot=""
    )


def test_stored_masks_keep_their_meaning():
    assert cpuid.names(WITH_AVX) == {"pni", "avx", "avx2"}
    assert cpuid.names(f"{1 << 20 | 1 << 79:x}") == {"avx512f", "rdtscp"}


def test_a_host_must_have_the_features_and_no_older_kernel():
    assert "KVM lacks here: avx, avx2. Use" in incompatibility([replace(HOST, features=PLAIN)], HOST)
    assert incompatibility([HOST], replace(HOST, features=PLAIN)) is None
    assert "made on Linux 6.12, and this host runs the older 6.8" in incompatibility(
        [HOST], replace(HOST, kernel="6.12")
    )
    assert incompatibility([replace(HOST, kernel="6.12")], HOST) is None
    assert incompatibility([replace(HOST, kernel="7.0")], replace(HOST, kernel="6.12")) is None


def test_a_released_manifest_records_neither_and_restores():
    stored = json.loads(manifest(HOST).model_dump_json(exclude={"balloon"})) | {"signature": RELEASED}
    released = Manifest.model_validate_json(json.dumps(stored))
    assert incompatibility([replace(HOST, features=PLAIN, kernel="5.10")], released.compatibility) is None
    assert json.loads(released.model_dump_json())["signature"] == RELEASED
    assert released.has_unsafe_balloon
    assert Manifest.model_validate_json(manifest(HOST).model_dump_json()).compatibility == HOST


@pytest.mark.parametrize("damage", [{"features": "avx"}, {"kernel": "six"}])
def test_a_malformed_signature_is_found_when_it_is_read(damage):
    stored = json.loads(manifest(HOST).model_dump_json()) | {"signature": RELEASED | damage}
    with pytest.raises(ValidationError):
        Manifest.model_validate_json(json.dumps(stored))


def test_a_descendant_needs_what_its_guest_has_seen():
    parent = replace(HOST, features=PLAIN, kernel="6.1")
    assert HOST.after(parent) == replace(HOST, features=PLAIN)
    assert HOST.after(Compatibility(**RELEASED)) == replace(HOST, features=None)
    assert replace(HOST, monitor="qemu").after(replace(parent, monitor="qemu")).features == WITH_AVX


def test_base_is_renewed_for_a_kernel_series_but_not_for_a_patch(monkeypatch):
    monkeypatch.setattr(x86, "kernel_arguments", lambda *_: "quiet")
    monkeypatch.setattr(cpuid, "offered", lambda: WITH_AVX)

    def version(compatibility):
        return base_template.version(BootFiles(Path("kernel"), Path("initramfs")), Path("disk"), compatibility)

    def on(kernel, accelerator):
        monkeypatch.setattr(platform, "release", lambda: kernel)
        return version(Compatibility.of_host("qemu", "7.2.0", accelerator))

    assert on("6.8.0-45-generic", "kvm") == on("6.8.12+deb13-amd64", "kvm") != on("6.1.0", "kvm")
    assert on("6.8.0", "tcg") == on("6.1.0", "tcg")
    assert version(HOST) != version(replace(HOST, features=PLAIN))
    # The first release's guests on KVM, which may have an unsafe balloon, are all replaced.
    assert version(HOST) not in (version(Compatibility(**RELEASED)), "bc6a941aa96ecb6f")
