"""The launchers of a job's hosts. They meet through torch's rendezvous, then keep each other told through its store."""

import contextlib
import ipaddress
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import pydantic
from torch.distributed import Store
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousHandler,
    RendezvousParameters,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from typing_extensions import override

from truestep.errors import TruestepError, UsageError, first_line
from truestep.launch.environment import LOOPBACK
from truestep.launch.failures import Failure
from truestep.launch.settings import Cluster

_BEAT_SECONDS = 0.25


@dataclass
class Attempt:
    port: int = 0  # of the ranks' store, which the first host serves
    failures: list[Failure] = field(default_factory=list)
    is_over: bool = False


@dataclass
class HostState:
    address: str = LOOPBACK
    attempts: list[Attempt] = field(default_factory=list)
    signals: list[int] = field(default_factory=list)
    is_aborting: bool = False
    has_left: bool = False
    beats: int = 0


_WIRE = pydantic.TypeAdapter(HostState)


class OneHost:
    """A job on this host alone, which listens on loopback only."""

    def __init__(self) -> None:
        self.rank = 0
        self.own = HostState()
        self.states = [self.own]

    @property
    def is_local(self) -> bool:
        return all(ipaddress.ip_address(state.address).is_loopback for state in self.states)

    def address_of_first(self) -> str:
        return LOOPBACK

    def network_variables(self) -> dict[str, str]:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _interface_with(LOOPBACK))

    def failures(self, number: int) -> list[Failure]:
        return [failure for state in self.states for one in state.attempts[number:][:1] for failure in one.failures]

    def signals(self) -> list[int]:
        return [number for state in self.states for number in state.signals]

    def check_contact(self) -> None:
        """Raises if another host is lost."""

    def wait_for_all(self, condition: Callable[[HostState], Any]) -> None:
        while not (self.own.is_aborting or all(map(condition, self.states))):
            self.check_contact()
            for host, state in enumerate(self.states):
                if state.has_left and not condition(state):
                    raise TruestepError(f"The launcher of host {host} ({state.address}) has ended. See its output.")
            time.sleep(0.05)


class SeveralHosts(OneHost):
    def __init__(self, cluster: Cluster, store: Store, rank: int) -> None:
        super().__init__()
        self.rank, self._cluster, self._store = rank, cluster, store
        self._keys = [f"truestep/host/{host}" for host in range(cluster.hosts)]
        self._heard_at = [time.monotonic()] * cluster.hosts
        self.own.address = _route_to(cluster.address)
        self.states = [self.own if host == rank else HostState() for host in range(cluster.hosts)]
        self._exchange()
        if not self.is_local and ipaddress.ip_address(self.own.address).is_loopback:
            # Many systems resolve their own name to loopback, which the other hosts cannot reach.
            others = (state.address for state in self.states if not ipaddress.ip_address(state.address).is_loopback)
            self.own.address = _route_to(next(others))
        self._is_closed = False
        # The heartbeat has a thread of its own, because a call to the store blocks for minutes once the link is cut.
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    @override
    def address_of_first(self) -> str:
        return self.states[0].address

    @override
    def network_variables(self) -> dict[str, str]:
        # gloo would pick its address by the host's name. NCCL finds the fastest network by itself.
        return {"GLOO_SOCKET_IFNAME": _interface_with(self.own.address)}

    @override
    def check_contact(self) -> None:
        for host, state in enumerate(self.states):
            silence = time.monotonic() - self._heard_at[host]
            if state is self.own or state.has_left:
                continue
            if silence > self._cluster.heartbeat_timeout or not self._thread.is_alive():
                raise TruestepError(
                    f"Lost contact with host {host} ({state.address}), last heard {silence:.0f} s ago. Check the "
                    "network and that host's launcher, then run the same commands again to resume."
                )

    def close(self) -> None:
        """One of the launchers serves the store, so none leaves before all have heard the outcome."""
        self.own.has_left = True
        deadline, beats = time.monotonic() + 3, self.own.beats
        while self._thread.is_alive() and time.monotonic() < deadline:
            if self.own.beats > beats + 1 and all(state.has_left for state in self.states):
                break
            time.sleep(0.05)
        self._is_closed = True
        self._thread.join(2 * _BEAT_SECONDS)

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone, which check_contact reports
            while not self._is_closed:
                self._exchange()
                time.sleep(_BEAT_SECONDS)

    def _exchange(self) -> None:
        self._store.set(self._keys[self.rank], _WIRE.dump_json(self.own).decode())
        for host, text in enumerate(self._store.multi_get(self._keys)):
            state = _WIRE.validate_json(text)
            if host != self.rank:
                if state != self.states[host]:
                    self._heard_at[host] = time.monotonic()
                self.states[host] = state
        self.own.beats += 1


@contextlib.contextmanager
def meet(cluster: Cluster | None) -> Iterator[OneHost]:
    if cluster is None:
        yield OneHost()
        return
    hosts = _rendezvous(cluster)
    try:
        yield hosts
    finally:
        hosts.close()


def _rendezvous(cluster: Cluster) -> SeveralHosts:
    own_address = _route_to(cluster.address)
    endpoint = f"[{cluster.address}]:{cluster.port}" if ":" in cluster.address else f"{cluster.address}:{cluster.port}"

    def handler(**options: Any) -> RendezvousHandler:
        options |= cluster.options
        size = cluster.hosts
        return get_rendezvous_handler(
            RendezvousParameters(cluster.backend, endpoint, "truestep", size, size, own_address, **options)
        )

    try:
        try:
            # torch goes by the host's name alone, and would miss an address of one of its interfaces.
            chosen = handler(rank=cluster.rank, is_host=_is_own(cluster.address))
        except RendezvousConnectionError:
            if not _is_own(cluster.address):
                raise
            chosen = handler(is_host=False)  # another launcher on this host serves the store
        meeting = chosen.next_rendezvous()
        return SeveralHosts(cluster, meeting.store, meeting.rank)
    except (RuntimeError, RendezvousError, TimeoutError) as error:
        raise TruestepError(
            f"The {cluster.hosts} hosts did not meet at {endpoint}: {first_line(error)}. Start "
            "the same command on each, with its own --machine_rank, and check that the port is open and free."
        ) from None


def _route_to(host: str) -> str:
    """This host's address on the way to that one. No packet is sent."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UsageError(f"--main_process_ip {host} cannot be reached: {error.strerror}. Check the address.") from None


def _is_own(host: str) -> bool:
    source = _route_to(host)
    return ipaddress.ip_address(source).is_loopback or any(
        found[4][0] == source for found in socket.getaddrinfo(host, 9)
    )


def _interface_with(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), "lo")
