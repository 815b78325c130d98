"""E2B's commands, on a server whose disk server is stopped."""

import os
import signal

import pytest
from e2b import Sandbox


@pytest.mark.slow
@pytest.mark.waits
def test_a_command_that_a_stall_outlasts_fails_and_is_not_recorded_as_timed_out(server, use_server):
    use_server(client := server.start())
    with Sandbox.create("base", timeout=3600) as box:
        [disks] = [pid for pid, command in server.processes().items() if "storage.disk" in command]
        command = box.commands.run("sleep 600", background=True, timeout=8)
        os.kill(disks, signal.SIGSTOP)
        try:
            with pytest.raises(Exception, match="a part of the server stood still"):
                command.wait()
        finally:
            os.kill(disks, signal.SIGCONT)
        [seen] = client.sandbox(box.sandbox_id).checkpoint().observation.steps
        assert (seen.timed_out, seen.unfinished) == (False, True)
