"""Making NCCL write a log of its own for each rank, and reading from it which transport it used."""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

SOCKETS, UNKNOWN, INFINIBAND = "sockets", "unknown", "infiniband"
_LINK_LAYERS = {"IB": INFINIBAND, "RoCE": "roce"}
_LIBFABRIC_PROVIDERS = {"efa": "efa", "cxi": "slingshot", "verbs": "verbs", "tcp": SOCKETS, "sockets": SOCKETS}

_CHOSEN = re.compile(r"NCCL INFO Using network (.*\S)")
_CONNECTION = re.compile(r"NCCL INFO .* via NET/([^/\n]+)/(\d+)(\S*)")
_ADAPTERS = re.compile(r"NCCL INFO NET/IB : Using(.*)")
_ADAPTER = re.compile(r"\[(\d+)\] ?[^\s/=]+/(\w+)")
_PROVIDER = re.compile(r"NCCL INFO NET/OFI Selected provider is (\w+)", re.IGNORECASE)
_WARNING = re.compile(r"NCCL (?:WARN (.*\S)|INFO (NET/IB : No device found|Failed to open libibverbs))")


@dataclass(frozen=True)
class Evidence:
    """What one rank's log shows."""

    transports: frozenset[str]
    networks: frozenset[str]  # NCCL's names for its network modules, such as IB, IBext_v8 or Socket
    gpudirect: bool
    sharp: bool
    warnings: tuple[str, ...]


def parse(text: str) -> Evidence:
    """Only ranks at a node's edge log connections. The others say only which network they chose."""
    connections = _CONNECTION.findall(text)
    networks = frozenset(_CHOSEN.findall(text)) | {network for network, _, _ in connections}
    adapters_used = {adapter for _, adapter, _ in connections}
    return Evidence(
        frozenset(each for network in networks for each in _transports(network, adapters_used, text))
        or frozenset([UNKNOWN]),
        networks,
        any("/GDRDMA" in options for _, _, options in connections),
        "via COLLNET/SHARP" in text,
        tuple(dict.fromkeys(warning or notice for warning, notice in _WARNING.findall(text))),
    )


def _transports(network: str, adapters_used: set[str], text: str) -> set[str]:
    if network == "Socket":
        return {SOCKETS}
    if network == "IB" or network.startswith("IBext"):
        listing = " ".join(_ADAPTERS.findall(text))
        links = dict(_ADAPTER.findall(listing))
        # Where NCCL has fused adapters, the numbers of its connections are not those of the listing.
        if adapters_used and adapters_used <= set(links) and "={" not in listing:
            links = {adapter: links[adapter] for adapter in adapters_used}
        return {_LINK_LAYERS.get(link, UNKNOWN) for link in links.values()} or {UNKNOWN}
    if "Libfabric" in network or network == "OFI":
        return {_LIBFABRIC_PROVIDERS.get(provider, UNKNOWN) for provider in _PROVIDER.findall(text)} or {UNKNOWN}
    return {UNKNOWN}  # UCX too: it may pick TCP, and NCCL's log does not say


def read(path: Path) -> Evidence:
    return parse(path.read_text(errors="replace") if path.exists() else "")


def direct_to(default: Path) -> Path:
    """Set NCCL's variables, which it reads once. Returns the file that it will write, which does not exist yet."""
    environment = os.environ
    if environment.get("NCCL_DEBUG", "").upper() != "TRACE":
        environment["NCCL_DEBUG"] = "INFO"
    environment["NCCL_DEBUG_SUBSYS"] = _with_init(environment.get("NCCL_DEBUG_SUBSYS") or "INIT,BOOTSTRAP,ENV")
    pattern = environment.get("NCCL_DEBUG_FILE", "")
    fields = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
    path = Path(re.sub("%.", lambda field: fields.get(field[0], field[0]), pattern)).absolute()
    if not ({"%h", "%p"} <= set(re.findall("%.", pattern)) and os.access(path.parent, os.W_OK)):
        path = default.absolute()  # the site's file would not be this rank's alone
    environment["NCCL_DEBUG_FILE"] = str(path).replace("%", "%%")
    if path.exists():  # it is no evidence for this start, but may say why the last one failed
        path.replace(path.with_name(f"{path.name}.previous"))
    return path


def _with_init(subsystems: str) -> str:
    """A list that starts with ^ names what to leave out."""
    others = [name for name in subsystems.removeprefix("^").split(",") if name.upper() != "INIT"]
    if subsystems.startswith("^"):
        kept_out = [name for name in others if name.upper() != "ALL"]
        return "^" + ",".join(kept_out) if kept_out else "INIT" if others else "ALL"
    return ",".join(["INIT", *others])
