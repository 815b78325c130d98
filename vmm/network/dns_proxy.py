"""DNS for guests. The server answers it, so it sees which addresses an allowed name stands for."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from ipaddress import ip_address

import dns.asyncresolver
import dns.exception
import dns.message
import dns.rcode
import dns.resolver
from dns.rdatatype import AAAA, A

from storage.concurrency import BackgroundTasks
from vmm.machine import MachineError

Upstream = dns.asyncresolver.Resolver

_LONGEST_QUERY = 1232
_MAX_PENDING = 64
_TIMEOUT = 10.0


def upstream(listed: str | None) -> Upstream:
    """The resolvers in `listed`, or else the host's. Blocks."""
    try:
        resolver = Upstream(configure=not listed)
        if listed:
            resolver.nameservers = [str(ip_address(each)) for each in listed.replace(",", " ").split()]
    except (ValueError, dns.exception.DNSException) as error:
        raise MachineError(f"{error}; set TREESEARCH_DNS to resolvers' addresses, with commas between") from error
    return resolver


class DnsProxy:
    """One guest's name server. It owns two bound sockets, and tells `found` an answer's addresses before the guest."""

    def __init__(
        self, upstream: Upstream, resolves: Callable[[str], bool], found: Callable[[str, list[str]], Awaitable[None]]
    ) -> None:
        self._upstream, self._resolves, self._found = upstream, resolves, found
        self._background = BackgroundTasks()
        self._sockets: list[socket.socket] = []

    def serve(self, datagrams: socket.socket, streams: socket.socket) -> None:
        self._sockets = [datagrams, streams]
        loop = asyncio.get_running_loop()
        loop.add_reader(datagrams, self._receive, datagrams)
        loop.add_reader(streams, self._accept, streams)

    async def close(self) -> None:
        for each in self._sockets:
            asyncio.get_running_loop().remove_reader(each)
        await self._background.drain(cancel=True)

    def _receive(self, datagrams: socket.socket) -> None:
        async def reply(query: bytes, sender: tuple[str, int]) -> None:
            with suppress(OSError, dns.exception.DNSException):
                datagrams.sendto(await self._answer(query, whole=False), sender)

        with suppress(OSError):
            received = datagrams.recvfrom(_LONGEST_QUERY)
            if len(self._background) < _MAX_PENDING:
                self._background.start(reply(*received))

    def _accept(self, streams: socket.socket) -> None:
        with suppress(OSError):
            stream, _ = streams.accept()
            if len(self._background) < _MAX_PENDING:
                self._background.start(self._converse(stream))
            else:
                stream.close()

    async def _converse(self, stream: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=stream)
        with closing(writer), suppress(OSError, EOFError, dns.exception.DNSException):
            async with asyncio.timeout(_TIMEOUT):
                for _ in range(4):  # One packet could hold hundreds of queries, past the limit on their rate.
                    if (length := int.from_bytes(await reader.readexactly(2))) > _LONGEST_QUERY:
                        return
                    reply = await self._answer(await reader.readexactly(length), whole=True)
                    writer.write(len(reply).to_bytes(2) + reply)

    async def _answer(self, wire: bytes, whole: bool) -> bytes:
        query = dns.message.from_wire(wire)
        if len(query.question) != 1:
            raise dns.exception.FormError
        [question] = query.question
        reply = dns.message.make_response(query, recursion_available=True)
        name = question.name.to_text(omit_final_dot=True).lower()
        if not self._resolves(name):
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype != AAAA:  # Told of no IPv6 addresses, programs do not wait on them.
            try:
                # Asked afresh: nothing of the guest's query but its name and type goes any further.
                found = await self._upstream.resolve(question.name, question.rdtype, raise_on_no_answer=False)
            except dns.resolver.NXDOMAIN:
                reply.set_rcode(dns.rcode.NXDOMAIN)
            except dns.exception.DNSException:
                reply.set_rcode(dns.rcode.SERVFAIL)
            else:
                reply.answer = found.response.answer
                if question.rdtype == A:
                    await self._found(name, [record.address for record in found])
        return reply.to_wire(max_size=65535 if whole else max(512, query.payload), prefer_truncation=True)
