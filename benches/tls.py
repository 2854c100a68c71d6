"""Encrypted connections across a veth pair, beside TLS 1.3 through `ssl` and asyncio."""

import asyncio
import datetime
import functools
import socket
import ssl
import tempfile
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import burstwire as bw
from benches import duel
from benches.compare.libraries import OURS
from benches.results import Work
from burstwire import aio

TLS = "tls"
SMALL, LARGE = 64, 1 << 20
LATENCY = Work("64 B latency", "µs", True)
BANDWIDTH = Work("1 MiB", "GB/s")
OPENING = Work("Opening a connection, with one echo", "µs", True)
WORKS = LATENCY, BANDWIDTH, OPENING


def write_certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=bench")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(pem))


def context(certificate, is_server):
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version, made.check_hostname = ssl.TLSVersion.TLSv1_3, False
    if is_server:
        made.load_cert_chain(certificate)
        made.num_tickets = 0
    else:
        made.load_verify_locations(certificate)
    return made


class Stream:
    """A TLS socket with the two calls of a connection. Both ends know each message's size."""

    def __init__(self, plain, certificate, is_server):
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = context(certificate, is_server).wrap_socket(plain, is_server)
        self.send, self.close = self._socket.sendall, self._socket.close

    def recv_into(self, view):
        have = self._socket.recv_into(view)
        while have < len(view):
            have += self._socket.recv_into(view[have:])


def listen(library, host):
    if library == TLS:
        return (listener := socket.create_server((host, 0))), listener.getsockname()[1]
    return (listener := bw.listen(f"{host}:0", encrypt=True)), int(listener.address.rpartition(":")[2])


def answer(library, listener, certificate):
    """Echoes small messages, and then takes large ones, until one starts with a zero."""
    conn = Stream(listener.accept()[0], certificate, True) if library == TLS else listener.accept()
    for size in SMALL, LARGE:
        view = memoryview(bytearray(b"\1" * size))
        while view[0]:
            conn.recv_into(view)
            if size == SMALL or not view[0]:
                conn.send(view)
    conn.close()
    listener.close()


def ask(library, host, port, certificate, seconds):
    if library == TLS:
        conn = Stream(socket.create_connection((host, port)), certificate, False)
    else:
        conn = bw.connect(f"{host}:{port}", encrypt=True)
    times = []
    for size in SMALL, LARGE:
        message, view, count, start = b"\1" * size, memoryview(bytearray(size)), 1, time.perf_counter()
        while time.perf_counter() < start + seconds:
            conn.send(message)
            if size == SMALL:
                conn.recv_into(view)
            count += 1
        conn.send(last := b"\0" + message[1:])
        conn.recv_into(view)
        times.append((time.perf_counter() - start) / count)
        if view != last:
            raise RuntimeError(f"{library} echoed something else")
    conn.close()
    return {LATENCY: times[0] / 2 * 1e6, BANDWIDTH: LARGE / times[1] / 1e9}


async def echo_once_each(library, host, port, certificate):
    """Until a client sends zeros."""
    done, kept = asyncio.Event(), []

    async def echo(reader, writer):
        kept.append(writer)
        writer.write(message := await reader.readexactly(SMALL))
        if not message[0]:
            done.set()

    if library == TLS:
        await asyncio.start_server(echo, host, port, ssl=context(certificate, True))
        return await done.wait()
    async for conn in await aio.listen(f"{host}:{port}", encrypt=True):
        kept.append(conn)
        await conn.send(message := await conn.recv())
        if not message[0]:
            return await conn.flush()


async def open_many(library, host, port, certificate, count):
    """One at a time, and all stay open. The first waits for the server, and is not timed."""
    kept, tls = [], context(certificate, False)

    async def echo(message):
        if library == TLS:
            kept.append(ends := await asyncio.open_connection(host, port, ssl=tls))
            ends[1].write(message)
            return await ends[0].readexactly(SMALL)
        kept.append(conn := await aio.connect(f"{host}:{port}", encrypt=True))
        await conn.send(message)
        return await conn.recv()

    while not kept:
        try:
            await echo(b"\1" * SMALL)
        except ConnectionError:
            await asyncio.sleep(0.05)
    start = time.perf_counter()
    for message in [b"\1" * SMALL] * (count - 1) + [bytes(SMALL)]:
        if await echo(message) != message:
            raise RuntimeError(f"{library} echoed something else")
    return {OPENING: (time.perf_counter() - start) / count * 1e6}


def run_loop(function, *args):
    return asyncio.run(function(*args))


def measure(library, places, seconds):
    with tempfile.TemporaryDirectory() as folder, duel.processes(places, library) as (client, server):
        write_certificate(certificate := Path(folder, "bench.pem"))
        host = places[1].ipv4
        listener, port = server.run(listen, library, host)
        answering = server.start(answer, library, listener, certificate)
        figures = client.run(ask, library, host, port, certificate, seconds)
        answering.result()
        answering = server.start(run_loop, echo_once_each, library, host, port + 1, certificate)
        figures |= client.run(
            run_loop, open_many, library, host, port + 1, certificate, int(600 * seconds) + 1
        )
        answering.result()
    return figures


def run(contest):
    timed = functools.partial(measure, seconds=contest.seconds)
    contest.run("tls", "veth", (OURS, TLS), timed, WORKS, asleep=[LATENCY, BANDWIDTH])
