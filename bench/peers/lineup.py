"""Installs each peer, converts the model for it, and picks its settings."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console

from ...engine.checkpoint import Checkpoint
from ...engine.errors import VergenceError
from ..cache import built, cache_folder, is_built
from ..client import Json
from ..load.target import base_url
from ..processor import has_bfloat16, has_int8_dot_product, isa_environment
from .child import run_to_end
from .peer import DrivenPeer, LaunchedPeer, Peer, ServedPeer

BASELINE = "baseline"
DEFAULT_TIMEOUT_S = 1800.0
BUILD_TIMEOUT_S = 3600.0
GB = 1e9
OPENVINO_ENVIRONMENT = "environments/openvino"
# optimum-intel exports SmolVLM with no later transformers. Its processor needs num2words.
OPENVINO_PACKAGES = ["openvino-genai>=2026.4", "optimum-intel>=2.2", "transformers==4.57.*"]
OPENVINO_PACKAGES += ["num2words", "pillow"]
OPENVINO_WEIGHTS = {
    8: ["--weight-format", "int8"],
    4: ["--weight-format", "int4", "--group-size", "128", "--ratio", "1.0"],
}
VLLM_FLAGS = [
    *("--max-model-len", "8192", "--max-num-seqs", "16", "--skip-mm-profiling"),
    *("--limit-mm-per-prompt", '{"image": 1, "video": 0}', "--generation-config", "vllm"),
    "--trust-request-mm-kwargs",  # crowd sets its own tiling
]
VLLM_ENVIRONMENT = {
    "VLLM_API_KEY": "",
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # by default it keeps a core out of its kernels
}


@dataclass(frozen=True)
class PeerOptions:
    # By a key of PEERS, its interpreter or URL. None means the usual place.
    places: Mapping[str, str | None] = field(default_factory=dict)
    install: bool = False
    isa: str | None = None  # it limits Vergence and the baseline too
    bits: int = 8
    timeout_s: float = DEFAULT_TIMEOUT_S

    @property
    def serve_flags(self) -> list[str]:
        """Those that give Vergence as many bits."""
        return ["--quantization", "int4"] if self.bits == 4 else []


NO_PEERS = PeerOptions()


def is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


class Lineup:
    """Each method gives one engine's peers: several, where the best settings depend on the row."""

    def __init__(self, checkpoint: Checkpoint, options: PeerOptions, with_baseline: bool) -> None:
        self._checkpoint, self._options, self._with_baseline = checkpoint, options, with_baseline
        self._env = isa_environment(options.isa)
        self._files = [checkpoint.path(file) for file in checkpoint.weight_files()]
        self._weights = sum(file.stat().st_size for file in self._files) / 2  # as if all 16-bit

    def baseline(self) -> Peer:
        settings = {"model": self._checkpoint.folder}
        return self._driven(BASELINE, 4, sys.executable, "transformers", settings)

    def transformers(self, place: str | None) -> Iterator[Peer]:
        settings = {"model": self._checkpoint.folder, "fastest": True}
        settings["beside_baseline"] = self._with_baseline and place is None
        yield self._driven("transformers", 4, place or sys.executable, "transformers", settings)

    def openvino(self, place: str | None) -> Iterator[Peer]:
        python, weights = place or self._openvino_python(), f"int{self._options.bits}"

        def export(folder: Path) -> None:
            command = [python, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
            command += ["--model", self._checkpoint.folder, "--task", "image-text-to-text"]
            command += OPENVINO_WEIGHTS[self._options.bits]
            _build("Exporting to OpenVINO", [*command, folder])

        def quantize_encoder(folder: Path) -> None:
            command = [python, "-m", "drivers.quantize_encoder", exported, folder]
            _build("Quantizing OpenVINO's encoder", command)

        def peer(variant: str, folder: Path, precision: str) -> Peer:
            settings = {"folder": str(folder), "precision": precision}
            return self._driven(f"OpenVINO {weights}, {variant}", 2.5, python, "openvino", settings)

        exported = self._converted(f"openvino-{weights}", export)
        # With f32 it rounds activations to int8 where there is VNNI, which can beat bf16.
        precisions = ["f32", "bf16"] if has_bfloat16(self._options.isa) else ["f32"]
        yield from (peer(precision, exported, precision) for precision in precisions)
        folder = self._converted(f"openvino-{weights}-static", quantize_encoder)
        static = peer("static encoder", folder, precisions[-1])
        static.only_images = True
        yield static

    def vllm(self, place: str | None) -> Iterator[Peer]:
        timeout_s, isa = self._options.timeout_s, self._options.isa
        if place is None:
            raise VergenceError(
                "Its makers publish no CPU build on PyPI. Install one, and give "
                "--peers vllm=PYTHON or vllm=URL."
            )
        if is_url(place):
            settings = "as its server was started" + ", which --isa cannot limit" * bool(isa)
            yield ServedPeer("vLLM", timeout_s, base_url(place), settings)
            return

        def quantize(folder: Path) -> None:
            command = [sys.executable, "-m", "drivers.write_w8a8", self._checkpoint.folder, folder]
            _build("Quantizing for vLLM", command)

        dtype = "bfloat16" if has_bfloat16(isa) else "float32"
        # Without VNNI, its int8 layers decode several times slower than its float32 ones.
        int8 = has_int8_dot_product(isa)
        folder = self._converted("w8a8", quantize) if int8 else self._checkpoint.folder
        settings, bytes_a_weight = (f"W8A8, {dtype}", 2.5) if int8 else (dtype, 4)
        command = [place, "-m", "drivers.run_vllm", "serve", folder, "--dtype", dtype, *VLLM_FLAGS]
        # Code that it compiled for one instruction set must not serve under another.
        compiled = cache_folder() / "vllm" / (isa or "host")
        caches = {"VLLM_CACHE_ROOT": str(compiled), "TORCHINDUCTOR_CACHE_DIR": str(compiled)}
        env, memory = self._env | VLLM_ENVIRONMENT | caches, bytes_a_weight * self._weights + 5 * GB
        yield LaunchedPeer("vLLM", memory, timeout_s, command, env, settings)

    def _driven(
        self, name: str, bytes_a_weight: float, python: str, driver: str, settings: Json
    ) -> Peer:
        command = [python, "-m", f"drivers.run_{driver}"]
        memory = bytes_a_weight * self._weights + 2 * GB
        return DrivenPeer(name, memory, self._options.timeout_s, command, self._env, settings)

    def _openvino_python(self) -> str:
        if not (self._options.install or is_built(OPENVINO_ENVIRONMENT)):
            raise VergenceError(
                "It is not installed. Add --install-peers, or give --peers openvino=PYTHON."
            )

        def install(folder: Path) -> None:
            _build("Creating an environment", [sys.executable, "-m", "venv", folder])
            pip = [folder / "bin" / "python", "-m", "pip", "install"]
            _build("Installing OpenVINO", [*pip, *OPENVINO_PACKAGES])

        return str(built(OPENVINO_ENVIRONMENT, install) / "bin" / "python")

    def _converted(self, kind: str, convert: Callable[[Path], None]) -> Path:
        """The model in a peer's format. It is converted again if its files change."""
        files = [self._checkpoint.path("config.json"), *self._files]
        identity = repr([(str(file), file.stat().st_size, file.stat().st_mtime) for file in files])
        digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
        name = re.sub(r"[^\w.-]", "_", Path(self._checkpoint.name).name)
        return built(f"models/{name}-{digest}-{kind}", convert)


def _build(task: str, command: Sequence[str | Path]) -> None:
    Console(stderr=True, log_path=False).log(f"{task}. Later runs reuse the result.")
    run_to_end(task, command, BUILD_TIMEOUT_S)


PEERS = {"openvino": Lineup.openvino, "vllm": Lineup.vllm, "transformers": Lineup.transformers}
