"""The flags that `compare` and `page` share."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from ...frontend.cli.parser import Parser
from ..load.flags import amount
from ..processor import ISA_LIMITS
from .lineup import DEFAULT_TIMEOUT_S, OPENVINO_WEIGHTS, PEERS, PeerOptions, is_url

PEER_FLAGS = {"--peers", "--install-peers", "--peer-timeout", "--isa", "--bits"}


def add_peer_flags(parser: Parser) -> None:
    parser.add_argument(
        "--peers",
        nargs="*",
        type=_peer,
        metavar="NAME[=PLACE]",
        help=f"Also time some of {', '.join(PEERS)}, or all if none is named. "
        "PLACE is a Python that has the peer, or the URL of a vLLM",
    )
    about = "Install a missing OpenVINO with pip, under the cache folder"
    parser.add_argument("--install-peers", action="store_true", help=about)
    about = "For a peer or the baseline to start, and for each of its rows"
    parser.add_argument(
        "--peer-timeout", type=amount, default=DEFAULT_TIMEOUT_S, metavar="S", help=about
    )
    parser.add_argument(
        "--isa", choices=ISA_LIMITS, help="Limit every engine to these instructions"
    )
    about = "Of the weights: 4 gives Vergence and OpenVINO int4"
    parser.add_argument("--bits", type=int, choices=OPENVINO_WEIGHTS, default=8, help=about)


def peer_options(arguments: Namespace, all_by_default: bool = False) -> PeerOptions:
    places = dict(arguments.peers or ())
    if not places and (arguments.peers is not None or arguments.install_peers or all_by_default):
        places = dict.fromkeys(PEERS)
    return PeerOptions(
        places, arguments.install_peers, arguments.isa, arguments.bits, arguments.peer_timeout
    )


def _peer(text: str) -> tuple[str, str | None]:
    name, _, place = text.partition("=")
    if name not in PEERS:
        raise ArgumentTypeError(f"{name} is not one of {', '.join(PEERS)}")
    if is_url(place):
        if name != "vllm":
            raise ArgumentTypeError(f"{name} is a library, so give its Python and not a URL")
        return name, place
    return name, str(Path(place).expanduser()) if place.startswith("~") else place or None
