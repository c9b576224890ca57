"""Places the workers on a Ray cluster.

Ray only finds the hosts and starts the processes. They are the same as local workers, and talk to
the core over ZeroMQ, encrypted, with a key that is handed to them through Ray.
"""

import asyncio
import logging
from typing import Any

import ray
import zmq
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..errors import StartupError, VergenceError
from ..protocol import FromWorker, Join, Start
from .executor import WORKER_MODULE, Worker
from .process import CONNECT_TIMEOUT_S, LINK_KEY_VARIABLE, Process, ProcessFailed
from .transport import Channel, ChannelClosed, open_socket

PLACEMENT_TIMEOUT_S = 60.0
LAST_WORDS_TIMEOUT_S = 5.0

logger = logging.getLogger("vergence")


class Launcher:
    """A Ray actor. It ends with the core's job, and its worker's lifeline with it."""

    def place(self) -> tuple[str, list[str]]:
        return ray.util.get_node_ip_address(), [str(gpu) for gpu in ray.get_gpu_ids()]

    async def run(self, name: str, address: str, environment: dict[str, str]) -> VergenceError:
        """Runs a worker, and returns the cause of its death."""
        exited = asyncio.Event()
        process = Process(WORKER_MODULE, name, address, exited.set, environment=environment)
        await exited.wait()
        await process.stop()
        return process.cause_of_death()


class RemoteWorker:
    def __init__(self, name: str, launcher: Any, environment: dict[str, str]) -> None:
        self.name = name
        self._launcher = launcher  # Ray ends an actor when its last handle goes
        link = open_socket()
        key, link.curve_secretkey = zmq.curve_keypair()
        link.curve_server = True
        address = f"tcp://{ray.util.get_node_ip_address()}"
        address += f":{link.bind_to_random_port(address)}"
        self._channel = Channel[FromWorker](link, FromWorker | None)
        death = launcher.run.remote(name, address, environment | {LINK_KEY_VARIABLE: key.decode()})
        self._death = asyncio.ensure_future(death)
        self._death.add_done_callback(lambda _: self._channel.close())

    def send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except ChannelClosed:
            self._channel.close()

    async def receive(self, timeout_s: float | None) -> FromWorker:
        try:
            return await self._channel.receive(timeout_s)
        except TimeoutError:
            raise StartupError(
                f"{self.name} could not reach the server's host. Open TCP between the hosts."
            ) from None
        except ChannelClosed:
            pass
        try:
            raise await asyncio.wait_for(self._death, LAST_WORDS_TIMEOUT_S)
        except (RayError, TimeoutError) as error:
            raise ProcessFailed(f"{self.name} was lost ({type(error).__name__})") from None


async def start_ray_workers(start: Start) -> list[Worker]:
    """Starts each worker, and sends it its Join."""
    try:
        ray.init(address="auto", logging_level=logging.WARNING)
    except ConnectionError:
        raise StartupError(
            "No Ray cluster was found. Run `ray start` on every host first, or set RAY_ADDRESS."
        ) from None
    on_gpus = start.config.device == "cuda"
    if not on_gpus and ray.cluster_resources().get("GPU"):
        logger.warning("The Ray cluster has GPUs, but the workers use CPUs: pass --device cuda")
    launchers = await _place(start.config.tensor_parallel_size, on_gpus)
    places = await asyncio.gather(*(launcher.place.remote() for launcher in launchers))

    async def start_one(rank: int) -> Worker:
        host = places[rank][0]
        neighbours = [other for other, place in enumerate(places) if place[0] == host]
        # Each sees its neighbours' GPUs too, so that NCCL can copy between them directly.
        gpus = ",".join(gpu for other in neighbours for gpu in places[other][1])
        worker = RemoteWorker(f"worker {rank}", launchers[rank], {"CUDA_VISIBLE_DEVICES": gpus})
        await worker.receive(CONNECT_TIMEOUT_S)  # its greeting
        worker.send(Join(start, rank, host, len(neighbours), local_gpu=neighbours.index(rank)))
        return worker

    return await asyncio.gather(*map(start_one, range(len(launchers))))


async def _place(ranks: int, on_gpus: bool) -> list[Any]:
    """GPUs are packed onto few hosts. On CPUs, more hosts mean more cores."""
    resource, strategy = ("GPU", "PACK") if on_gpus else ("CPU", "SPREAD")
    group = ray.util.placement_group([{resource: 1}] * ranks, strategy)
    if not await asyncio.to_thread(group.wait, PLACEMENT_TIMEOUT_S):
        free = ray.available_resources().get(resource, 0)
        raise StartupError(
            f"The Ray cluster has {free:g} free {resource}(s), and {ranks} are needed. "
            "Add hosts, or lower --tensor-parallel-size."
        )
    actor: Any = ray.remote(num_cpus=int(not on_gpus), num_gpus=int(on_gpus))(Launcher)
    strategies = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(ranks))
    return [actor.options(scheduling_strategy=each).remote() for each in strategies]
