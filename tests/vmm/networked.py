"""The body of a conformance test that needs a process of its own, so that all its threads are in the test's host."""

import asyncio
import pickle
import socket
import sys

from tests.vmm.internet import HOST, OTHER, PORT, RESOLVER, WEB, reaches
from tests.vmm.machines import Machines, Snapshot
from vmm.network.gateway import open_gateway
from vmm.network.policy import Policy

# Holds one connection to each address, and on each request says which still answer.
HOLDER = f"""
import socket
held = [socket.create_connection((address, {PORT})) for address in ("{WEB}", "{OTHER}", "{HOST}")]
def answers(connection):
    try:
        return bool(connection.send(b"\\n") and connection.recv(99))
    except OSError:
        return False
while True:
    with open("/tmp/ask") as ask:
        ask.read()
    with open("/tmp/told", "w") as told:
        print(*map(answers, held), file=told)
"""
ASK = "echo > /tmp/ask; cat /tmp/told"


async def main(root):
    assert {name for _, name in socket.if_nameindex()} == {"lo", "wan"}
    machines = Machines()
    async with open_gateway(RESOLVER) as gateway, machines.cleanup:
        network = gateway.new_network()
        machines.cleanup.push_async_callback(network.close)
        await network.build()
        guest = await machines.restore(root, network=network.namespace, tun=network.far_end)
        sent = await guest.sh("cat /sys/class/net/eth0/statistics/tx_packets")
        assert sent == "0", f"an idle guest sent {sent} packets"
        assert await guest.sh(reaches(WEB)) == "closed"
        await network.enforce(Policy(allow=(HOST,), deny=()))
        assert await guest.sh(reaches("web.test")) == HOST
        await guest.sh(f"mkfifo /tmp/ask /tmp/told; python3 -IS -c '{HOLDER}' &")
        assert await guest.sh(ASK) == "True True True"
        await network.enforce(Policy(allow=(), deny=(OTHER,)))
        assert await guest.sh(ASK) == "True False False"
        await network.enforce(None)
        assert await guest.sh(ASK) == "False False False"

        unplugged = await machines.restore(root, await guest.capture())
        assert await unplugged.sh(reaches(WEB)) == "closed"


if __name__ == "__main__":
    asyncio.run(main(Snapshot(**pickle.load(sys.stdin.buffer))))
