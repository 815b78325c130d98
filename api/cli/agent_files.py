"""A folder that holds an agent, as the template from which each task gets it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from api.cli.output import say, stderr
from treesearch import Client, InvalidRequest
from treesearch.local_files import DockerIgnore, folder_digest
from treesearch.tasks.environment import AGENT_FOLDER


@dataclass(frozen=True)
class AgentFiles:
    folder: Path

    @cached_property
    def template(self) -> str:
        if not (self.folder.is_dir() and any(self.folder.iterdir())):
            raise InvalidRequest(f"--agent-files takes a folder that holds the agent, and {self.folder} is none")
        unchanged_by_a_run = DockerIgnore("**/__pycache__")
        return f"agent-{folder_digest(self.folder, unchanged_by_a_run)[:16]}"

    def build(self, client: Client) -> None:
        if any(template.name == self.template for template in client.templates()):
            return
        say(f"Copying {self.folder} into a guest, as {AGENT_FOLDER}. That is done once for these files.")
        with TemporaryDirectory() as scratch, stderr.status("Copying"):
            (dockerfile := Path(scratch, "Dockerfile")).write_text(f"FROM base\nCOPY . {AGENT_FOLDER}\n")
            Path(f"{dockerfile}.dockerignore").touch()  # The agent's own is not meant for this.
            client.build(self.folder, self.template, dockerfile=dockerfile)
