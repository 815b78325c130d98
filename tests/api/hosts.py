"""Records of hosts that a single server never reports, for the tests of what displays them."""

from treesearch.models.records import HostRecord, HostStatus


def host(name, state="ready", *, id=None, problem=None, sandboxes=0, **figures):
    usual = {"monitor": "firecracker", "accelerator": "kvm", "max_vms": 128, "running_vms": 0, "hot_vms": 0, "pid": 1}
    sizes = {"cpus": 64, "memory_total_bytes": 256 << 30, "memory_available_bytes": 192 << 30}
    status = None if state in ("down", "starting") else HostStatus(**usual | sizes | figures)
    record = HostRecord(id=id or f"id-{name}", name=name, state=state, problem=problem, sandboxes=sandboxes)
    return record.model_dump() | {"status": status and status.model_dump()}
