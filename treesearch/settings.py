"""A server's settings. Each is also a `TREESEARCH_*` variable."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from storage.oci.errors import ImageError
from storage.oci.references import parse_mirrors
from treesearch.locations import DEFAULT_PORT, default_data_dir
from treesearch.models.fields import RuntimeName


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TREESEARCH_", env_ignore_empty=True)

    data_dir: Path = Field(default_factory=default_data_dir, description="Where trees and layers are kept.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(DEFAULT_PORT, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    api_key: SecretStr | None = Field(None, description="If unset, one is generated into the data directory.")
    read_only_keys: SecretStr = Field(SecretStr(""), description="Keys for viewers, with commas between.")

    tls_cert: Path | None = Field(None, description="A PEM certificate chain, to serve HTTPS.")
    tls_key: Path | None = Field(None, description="Its private key.")
    log_format: Literal["text", "json"] = Field("text", description="json has a line for every request.")

    runtime: RuntimeName = Field("vm", description="What runs the guests of a new tree that names no runtime.")
    monitor: Literal["auto", "firecracker", "qemu"] = Field("auto", description="auto takes the best that works.")
    accelerator: Literal["auto", "kvm", "emulated"] = Field("auto", description="emulated never opens /dev/kvm.")
    disk_transport: Literal["auto", "fuse", "ublk", "nbd"] = Field(
        "auto", description="How disks reach guests: fuse or ublk on Firecracker, nbd on QEMU."
    )
    kernel: Path | None = Field(None, description="A guest kernel of your own.")
    firecracker: Path | None = Field(None, description="A Firecracker binary of your own, or a folder of several.")
    runsc: Path | None = Field(None, description="A gVisor of your own, in place of Debian's.")
    refuse_unsafe_balloon: bool = Field(False, description="Restore no guest that is open to CVE-2026-122192.")

    max_forks: int = Field(16, ge=1, description="The most forks of one node in one call.")
    max_vms: int = Field(128, ge=1, description="The most guests at once. Further work waits its turn.")
    max_queue: int = Field(8192, ge=0, description="The most forks that wait for a VM. More are refused at once.")
    queue_seconds: float = Field(600, gt=0, description="How long work waits for a VM before it is refused.")
    hot_memory_mib: int = Field(1024, ge=0, description="Memory for stopped VMs that are kept for their next step.")
    spare_memory_mib: int = Field(512, ge=0, description="With less left on the host, idle sandboxes give up theirs.")
    min_memory_mib: int = Field(128, ge=0, description="With less left on the host, new work is refused.")
    min_disk_mib: int = Field(256, ge=0, description="With less free in the data directory, new work is refused.")
    max_images: int = Field(8, ge=1, description="Memory images to keep, beyond those that running guests need.")
    spare_monitors: int = Field(2, ge=0, description="Monitors started ahead of need, for each image.")
    max_cached_templates: int = Field(64, ge=1, description="Templates made with `cached` to keep, as tasks' are.")

    network: bool = Field(False, description="Let trees and sandboxes ask for a network.")
    dns: str | None = Field(None, description="Resolvers for guests, with commas between; the host's unless given.")

    registry_mirrors: str = Field("", description="Asked first: a URL for Docker Hub, or REGISTRY=URL; commas between.")
    docker_config: Path | None = Field(None, description="A Docker config.json, whose logins serve every caller.")

    repository: str | None = Field(None, description="A shared folder or s3://BUCKET/PREFIX that trees are copied to.")
    repository_single_writer: bool = Field(
        False, description="No other server writes to the repository, so use it even if it lacks conditional writes."
    )
    s3_endpoint: str | None = Field(None, description="For a store other than AWS.")
    s3_region: str | None = Field(None, description="The region of the bucket.")
    s3_path_style: bool = Field(False, description="Put the bucket in the path, as most other stores want.")
    layer_cache_mib: int | None = Field(None, ge=1, description="Room for local copies of what the repository has.")

    ray: str | None = Field(None, description="A Ray head's HOST:PORT, or auto, to run VMs on that cluster's hosts.")
    host_timeout_seconds: float = Field(60, ge=6, description="A cluster's host that is silent this long is given up.")

    @field_validator("data_dir", "kernel", "firecracker", "runsc", "tls_cert", "tls_key")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @field_validator("docker_config")
    @classmethod
    def _through_links(cls, path: Path | None) -> Path | None:
        """It is read at each pull, and Kubernetes renews a mounted secret by moving a link."""
        return path and path.expanduser().absolute()

    @field_validator("runtime", "monitor", "accelerator", "disk_transport", mode="before")
    @classmethod
    def _any_case(cls, name: object) -> object:
        return name.strip().lower() if isinstance(name, str) else name

    @model_validator(mode="after")
    def _possible_monitor(self) -> Self:
        if (self.monitor, self.accelerator) == ("firecracker", "emulated"):
            raise ValueError("Firecracker runs only on KVM; set monitor to qemu, or accelerator to auto")
        return self

    @field_validator("registry_mirrors")
    @classmethod
    def _mirrors(cls, text: str) -> str:
        try:
            parse_mirrors(text)
        except ImageError as error:
            raise ValueError(str(error)) from None
        return text

    @model_validator(mode="after")
    def _whole_tls(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("give both tls_cert and tls_key, or neither")
        return self
