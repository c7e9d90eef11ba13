"""Connections between the processes of one job, each of which proves that it knows a secret.

Pickles travel over them, so nothing else is read from a connection before that proof.
"""

import fcntl
import hmac
import queue
import secrets
import socket
import struct
import threading
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

_SECONDS_TO_CONNECT = 10.0
_SECONDS_TO_PROVE = 60.0
_TOKEN_BYTES = 32
_MAX_ADDRESSES = 8
_SIOCGIFADDR = 0x8915


class Invitation(NamedTuple):
    """All that it takes to connect to a ``Listener``. It must stay off command lines."""

    secret: str
    unix_name: str
    port: int
    """The TCP port, which is 0 if only this host may connect."""
    hosts: list[str]
    """The listener's host name, and then its addresses, for peers that cannot resolve the name."""


def _own_addresses() -> list[str]:
    addresses = []
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, interface in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                request = struct.pack("40s", interface.encode())
                addresses.append(socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24]))
    return [address for address in addresses if not address.startswith("127.")][:_MAX_ADDRESSES]


def _read_token(link: socket.socket) -> bytes:
    token = b""
    while len(token) < _TOKEN_BYTES:
        if not (more := link.recv(_TOKEN_BYTES - len(token))):
            raise ConnectionError("the other end hung up")
        token += more
    return token


def _prove_both_ways(link: socket.socket, secret: str, own: bytes, is_listener: bool) -> bytes:
    """Exchanges tokens, and then signatures of both. Returns the other end's token."""

    def signature(by_listener: bool) -> bytes:
        tokens = own + theirs if is_listener else theirs + own
        return hmac.digest(secret.encode(), bytes([by_listener]) + tokens, "sha256")

    link.settimeout(_SECONDS_TO_PROVE)
    if link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.sendall(own)
    theirs = _read_token(link)
    link.sendall(signature(is_listener))
    if not hmac.compare_digest(_read_token(link), signature(not is_listener)):
        raise ConnectionError("the other end does not know this job's secret")
    link.settimeout(None)
    return theirs


class Listener(AbstractContextManager["Listener"]):
    """Accepts connections in the background, from this host alone unless ``is_public``."""

    def __init__(self, is_public: bool) -> None:
        self.accepted = queue.SimpleQueue[tuple[int, socket.socket]]()
        """Each connection that has proved itself, after the label that it gave."""
        # An abstract socket has no file, so no folder's path can be too long for it.
        unix_name, port, hosts = f"tilewright-{secrets.token_hex(16)}", 0, [socket.gethostname()]
        self._sockets = [socket.socket(socket.AF_UNIX)]
        self._sockets[0].bind(f"\0{unix_name}")
        if is_public:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._sockets.append(socket.create_server(("", 0), family=family, dualstack_ipv6=both))
            port, hosts = self._sockets[1].getsockname()[1], hosts + _own_addresses()
        self.invitation = Invitation(secrets.token_hex(_TOKEN_BYTES), unix_name, port, hosts)
        self._threads = [
            threading.Thread(target=self._accept, args=[door], daemon=True)
            for door in self._sockets
        ]
        for door, thread in zip(self._sockets, self._threads, strict=True):
            door.settimeout(None)
            door.listen(socket.SOMAXCONN)
            thread.start()

    def _accept(self, door: socket.socket) -> None:
        with suppress(OSError):  # The listener is closed.
            while True:
                # A stranger who says nothing must not keep the others waiting.
                threading.Thread(target=self._admit, args=[door.accept()[0]], daemon=True).start()

    def _admit(self, link: socket.socket) -> None:
        try:
            own = secrets.token_bytes(_TOKEN_BYTES)
            theirs = _prove_both_ways(link, self.invitation.secret, own, is_listener=True)
        except OSError:
            link.close()
        else:
            self.accepted.put((int.from_bytes(theirs[:8]), link))

    def __exit__(self, *_: object) -> None:
        for door, thread in zip(self._sockets, self._threads, strict=True):
            door.shutdown(socket.SHUT_RDWR)
            thread.join()
            door.close()


def _open(invitation: Invitation, host: str | None) -> socket.socket:
    if host is not None:
        return socket.create_connection((host, invitation.port), _SECONDS_TO_CONNECT)
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(f"\0{invitation.unix_name}")
    except OSError:
        link.close()
        raise
    return link


def connect(invitation: Invitation, label: int) -> socket.socket:
    """Connects to a listener, which learns the 64-bit label. Raises ``OSError`` if it cannot."""
    routes: list[str | None] = [None] if invitation.hosts[0] == socket.gethostname() else []
    causes = []
    for host in [*routes, *(invitation.hosts if invitation.port else [])]:
        link = None
        try:
            link, own = _open(invitation, host), label.to_bytes(8) + secrets.token_bytes(24)
            _prove_both_ways(link, invitation.secret, own, is_listener=False)
            return link
        except OSError as error:
            causes.append(f"{host or 'locally'}: {error.strerror or error}")
            if link is not None:
                link.close()
    cause = "; ".join(causes) or "it expects no other host"
    raise OSError(f"{socket.gethostname()} cannot connect to {invitation.hosts[0]} ({cause})")
