"""Thread counts follow the CPU quota on a host with far more cores, and GPUs are detected."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from vergence.engine.sizing.host import (
    THREAD_VARIABLES,
    has_gpu,
    limit_library_threads,
    usable_cores,
    usable_gpu_bytes,
)


def v2(**quotas):
    """Each keyword is a cgroup's folder, with _ for /."""
    files = {f"{path.replace('_', '/')}/cpu.max": f"{q} 100000\n" for path, q in quotas.items()}
    return "0::/pods/pod/app\n", files


def v1(listed, folder, quota):
    files = {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "50000\n"}
    return f"5:cpuset:/\n4:{listed}:/docker/id\n0::/\n", files


def host(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)


@pytest.mark.parametrize(
    ("cgroups", "cores"),
    [
        (v2(pods_pod_app="max"), 64),
        (v2(pods_pod_app=400000), 4),
        (v2(pods_pod_app=250000), 3),
        (v2(pods_pod_app=1000), 1),
        (v2(pods_pod_app=9900000), 64),
        (v2(pods="max", pods_pod=200000, pods_pod_app=800000), 2),
        (("0::/\n", {"cpu.max": "600000 100000\n"}), 6),  # in a cgroup namespace
        (v1("cpu,cpuacct", "cpu,cpuacct/docker/id", -1), 64),
        (v1("cpu,cpuacct", "cpu,cpuacct/docker/id", 75000), 2),
        (v1("cpu", "cpu/docker", 250000), 5),
        (v1("cpu,cpuacct", "cpu,cpuacct", 150000), 3),  # only its own group is mounted
        (v1("cpuacct,cpu", "cpu", 150000), 3),
        (("", {}), 64),
    ],
)
def test_the_tightest_quota_counts(many_cores, tmp_path, cgroups, cores):
    assert usable_cores(host(tmp_path, *cgroups)) == cores


def test_the_affinity_mask_counts(many_cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 9, 11})
    assert usable_cores(host(tmp_path, *v2(pods=800000))) == 3


def test_a_variable_that_the_user_set_is_kept(many_cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "7"})
    limit_library_threads(host(tmp_path, *v2(pods=300000)))
    assert os.environ == {"OMP_NUM_THREADS": "7", "RAYON_NUM_THREADS": "3"}


COUNT_POOLS = """
import psutil
count = psutil.Process().num_threads
import numpy
numpy.ones((512, 512)) @ numpy.ones((512, 512))
blas = count()
import tokenizers
tokenizers.Tokenizer(tokenizers.models.BPE()).encode_batch_fast(["a", "b"])
rayon = count() - blas
import torch
print(blas, rayon, torch.get_num_threads())
"""


@pytest.mark.skipif(usable_cores() < 2, reason="every pool has one thread anyway")
@pytest.mark.slow
def test_the_real_libraries_follow_the_variables(tmp_path, monkeypatch):
    clean = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    monkeypatch.setattr(os, "environ", clean)
    limit_library_threads(host(tmp_path, *v2(pods=50000)))
    counts = subprocess.check_output([sys.executable, "-c", COUNT_POOLS], env=clean, timeout=120)
    assert counts.split() == [b"1", b"1", b"1"]


@pytest.fixture
def nvml(monkeypatch):
    """Puts a stand-in for libnvidia-ml.so under the real pynvml; with no status, it is missing."""

    def install(init_status, gpus=0):
        def count(result):
            result._obj.value = gpus
            return pynvml.NVML_SUCCESS

        def load(name):
            if init_status is None:
                raise OSError(name)
            return SimpleNamespace(
                nvmlInitWithFlags=lambda flags: init_status,
                nvmlDeviceGetCount_v2=count,
                nvmlShutdown=lambda: pynvml.NVML_SUCCESS,
            )

        monkeypatch.setattr(pynvml, "CDLL", load)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return install


@pytest.mark.parametrize("gpus", [0, 2])
def test_nvml_counts_the_gpus(nvml, tmp_path, gpus):
    nvml(pynvml.NVML_SUCCESS, gpus)
    assert has_gpu(tmp_path) == (gpus > 0)


@pytest.mark.parametrize(("visible", "found"), [("", False), ("-1", False), ("1", True)])
def test_cuda_visible_devices_hides_gpus(nvml, tmp_path, monkeypatch, visible, found):
    nvml(pynvml.NVML_SUCCESS, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert has_gpu(tmp_path) == found


@pytest.mark.parametrize(
    "status", [pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, pynvml.NVML_ERROR_UNKNOWN]
)
def test_a_gpu_with_a_broken_driver_counts(nvml, tmp_path, status):
    nvml(status)
    assert has_gpu(tmp_path)


@pytest.mark.parametrize("status", [None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_without_nvml_only_the_driver_s_control_device_shows_a_gpu(nvml, tmp_path, status):
    nvml(status)
    assert not has_gpu(tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()  # the driver, but no card
    assert not has_gpu(tmp_path)
    (tmp_path / "dev/nvidia3").touch()
    assert has_gpu(tmp_path)


@pytest.mark.parametrize(
    ("free_gib", "share", "usable_gib"),
    [(19.5, 0.9, 18), (18, 0.9, 17.5), (19.5, 1, 19), (0.25, 0.9, 0)],
)
def test_a_gpu_keeps_headroom_when_its_share_is_not_all_free(free_gib, share, usable_gib):
    assert usable_gpu_bytes(int(free_gib * 2**30), 20 * 2**30, share) == usable_gib * 2**30
