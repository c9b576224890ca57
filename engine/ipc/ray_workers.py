"""Places the workers on a Ray cluster.

Ray only finds the hosts and starts the processes. They are the same as local workers, and talk to
the core over ZeroMQ, encrypted, with a key that is handed to them through Ray.
"""

import asyncio
import logging
import math
import os
from typing import Any

import ray
import zmq
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..errors import StartupError, VergenceError
from ..protocol import FromWorker, Join, Start
from .executor import WORKER_MODULE, Worker, start_local_workers
from .process import CONNECT_TIMEOUT_S, SERVER_KEY_VARIABLE, Process, ProcessLost
from .transport import Channel, ChannelClosed, open_socket

PLACEMENT_TIMEOUT_S = 60.0
EXIT_REPORT_TIMEOUT_S = 2.0
# Ray takes up to a minute to notice a host that is cut off. ZeroMQ's own thread answers a
# heartbeat, however busy the worker is. With no other replica to move to, there is no such hurry.
HEARTBEAT_S, CUT_OFF_AFTER_S = 0.25, 3.0
# The variables that the server passes on: the collective libraries', and a worker's own.
SHARED_PREFIXES = (
    *("NCCL_", "TORCH_NCCL_", "GLOO_", "UCX_", "FI_"),
    *("VERGENCE_WEIGHT_CACHE", "VERGENCE_MAX_CPU_ISA"),
)

logger = logging.getLogger("vergence")


class Launcher:
    """A Ray actor, and one worker's parent. It ends with the core's job, and so does the worker."""

    def __init__(self, shared_variables: dict[str, str]) -> None:
        for name, value in shared_variables.items():
            os.environ.setdefault(name, value)  # a host knows its own interfaces best

    def locate(self) -> tuple[str, list[str]]:
        return ray.util.get_node_ip_address(), [str(gpu) for gpu in ray.get_gpu_ids()]

    async def run(self, name: str, address: str, environment: dict[str, str]) -> VergenceError:
        """Runs a worker, and returns the cause of its death."""
        exited = asyncio.Event()
        process = Process(WORKER_MODULE, name, address, exited.set, environment=environment)
        await exited.wait()
        await process.stop()
        return process.cause_of_death()


class RemoteWorker:
    def __init__(
        self, name: str, launcher: Any, environment: dict[str, str], has_peers: bool
    ) -> None:
        self.name = name
        self._launcher = launcher  # Ray ends an actor when its last handle is dropped
        socket = open_socket()
        key, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_server = True
        if has_peers:
            socket.heartbeat_ivl = int(HEARTBEAT_S * 1000)
            socket.heartbeat_timeout = int(CUT_OFF_AFTER_S * 1000)
        address = f"tcp://{ray.util.get_node_ip_address()}"
        address += f":{socket.bind_to_random_port(address)}"
        self._channel = Channel[FromWorker](socket, FromWorker | None)
        death = launcher.run.remote(
            name, address, environment | {SERVER_KEY_VARIABLE: key.decode()}
        )
        self._death = asyncio.ensure_future(death)
        self._death.add_done_callback(lambda _: self._channel.close())

    def send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except ChannelClosed:
            self._channel.close()

    async def receive(self, timeout_s: float | None) -> FromWorker:
        """Only the wait for its connection has a timeout."""
        try:
            while timeout_s is None and not await self._channel.wait(HEARTBEAT_S):
                if not self._channel.connected:
                    self._channel.close()
            return await self._channel.receive(timeout_s)
        except TimeoutError:
            raise StartupError(
                f"{self.name} could not reach the server's host. Open TCP between the hosts."
            ) from None
        except ChannelClosed:
            pass
        try:
            raise await asyncio.wait_for(self._death, EXIT_REPORT_TIMEOUT_S)
        except (RayError, TimeoutError) as error:
            raise ProcessLost(f"{self.name} was lost or cut off ({type(error).__name__})") from None


async def start_ray_workers(start: Start) -> list[Worker]:
    """Starts each worker, and sends it its Join."""
    try:
        ray.init(address="auto", logging_level=logging.WARNING)
    except ConnectionError:
        if address := os.environ.get("RAY_ADDRESS"):
            raise StartupError(
                f"No Ray cluster was found at RAY_ADDRESS, {address}. "
                "Run `ray start` on every host first."
            ) from None
        # vLLM would start a Ray of one host, which places the workers no differently.
        logger.warning(
            "No Ray cluster was found, so all workers run on this host. "
            "To use several, run `ray start` on each first, or set RAY_ADDRESS."
        )
        return await start_local_workers(start)
    on_gpus = start.config.device == "cuda"
    if not on_gpus and ray.cluster_resources().get("GPU"):
        logger.warning("The Ray cluster has GPUs, but the workers use CPUs: pass --device cuda")
    launchers = await _create_launchers(start.config.tensor_parallel_size, on_gpus)
    placements = await asyncio.gather(*(launcher.locate.remote() for launcher in launchers))
    # Ray spreads the replicas evenly, and a host's workers divide its cores and memory.
    hosts = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    has_peers = start.config.data_parallel_size > 1
    per_host = math.ceil(start.config.total_workers / max(hosts, 1)) if has_peers else 0

    async def start_one(rank: int) -> Worker:
        host = placements[rank][0]
        local_ranks = [other for other, placement in enumerate(placements) if placement[0] == host]
        # Each sees the GPUs of all local ranks, so that NCCL can copy between them directly.
        gpus = ",".join(gpu for other in local_ranks for gpu in placements[other][1])
        name = f"worker {start.worker_number(rank)}"
        worker = RemoteWorker(name, launchers[rank], {"CUDA_VISIBLE_DEVICES": gpus}, has_peers)
        await worker.receive(CONNECT_TIMEOUT_S)  # it sends None once it has connected
        sharers = max(len(local_ranks), per_host)
        worker.send(Join(start, rank, host, sharers, local_gpu=local_ranks.index(rank)))
        return worker

    return await asyncio.gather(*map(start_one, range(len(launchers))))


async def _create_launchers(ranks: int, on_gpus: bool) -> list[Any]:
    """GPUs are packed onto few hosts. On CPUs, more hosts mean more cores."""
    resource, strategy = ("GPU", "PACK") if on_gpus else ("CPU", "SPREAD")
    group = ray.util.placement_group([{resource: 1}] * ranks, strategy)
    if not await asyncio.to_thread(group.wait, PLACEMENT_TIMEOUT_S):
        free = ray.available_resources().get(resource, 0)
        raise StartupError(
            f"The Ray cluster has {free:g} free {resource}(s), and {ranks} are needed. "
            "Add hosts, or lower --tensor-parallel-size or --data-parallel-size."
        )
    actor: Any = ray.remote(num_cpus=int(not on_gpus), num_gpus=int(on_gpus))(Launcher)
    strategies = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(ranks))
    shared = {name: text for name, text in os.environ.items() if name.startswith(SHARED_PREFIXES)}
    return [actor.options(scheduling_strategy=each).remote(shared) for each in strategies]
