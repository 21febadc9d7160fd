"""Each thing that the simulated driver takes for granted. A failure here is a fault of the simulation."""

import os
import signal

import psutil
import pytest

from nbgpu.model import Device
from nbgpu.probes import processes
from nbgpu.probes.visibility import visible_devices
from support.gpu import CONTEXT_MIB, MIB, RESERVED_MIB
from support.kernel import IMPORT_HOLD
from support.probing import cuda_uuids, probing_kernel, status
from support.real_card import DRIFT_MIB
from support.waiting import wait_for

pytestmark = pytest.mark.real_gpu

NOT_INITIALIZED, NO_DEVICE = 3, 100
IMPORT_CUDA = f"{IMPORT_HOLD}; from hold import cuda; import ctypes; count = ctypes.c_int()"
FORK = """
def in_fork(question):
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            os.write(writer, str(question()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    return os.read(reader, 100).decode()
"""


def asking_kernel(card):
    """A kernel with a context, `cuda` and `check`, and `pynvml` with the card's `handle`."""
    kernel = probing_kernel(card, holding_mib=2)
    kernel.ok(f"{IMPORT_CUDA}; from hold import check; import pynvml; pynvml.nvmlInit()")
    kernel.ok(f"handle = pynvml.nvmlDeviceGetHandleByUUID({card.device()['uuid']!r})")
    return kernel


def test_memory_is_charged_in_steps_of_2_mib_comes_back_when_freed_and_costs_no_ram(card):
    idle = card.used_mib()
    kernel = probing_kernel(card, holding_mib=2)
    before, ram = card.charged_mib(kernel.pid, idle), processes.ram_bytes(kernel.pid)
    kernel.ok("pointer = hold(511)")
    assert card.charged_mib(kernel.pid, idle) - before == 512
    assert processes.ram_bytes(kernel.pid) - ram < 64 * MIB
    kernel.ok("free(pointer)")
    assert card.charged_mib(kernel.pid, idle) == before


def test_an_allocation_shows_in_the_size_of_the_address_space(card):
    kernel = probing_kernel(card, holding_mib=2)
    process = psutil.Process(kernel.pid)
    before = process.memory_info().vms
    kernel.ok("pointer = hold(256)")
    holding = process.memory_info().vms
    kernel.ok("free(pointer)")
    assert min(holding - before, holding - process.memory_info().vms) > 200 * MIB


def test_a_context_has_a_fixed_cost_above_what_counts_as_an_idle_card(card, note):
    idle, costs = card.used_mib(), []
    for _ in range(2):
        kernel = probing_kernel(card, holding_mib=2)
        costs.append(card.charged_mib(kernel.pid, idle) - 2)
        kernel.close()
        wait_for(lambda: card.used_mib() - idle < DRIFT_MIB, "the memory to come back", timeout=30)
    note("MiB", f"{costs}, and {CONTEXT_MIB} in the simulator")
    assert costs[0] == costs[1] > 64


def test_cuda_leaves_out_the_reserve_which_the_first_memory_call_counts_as_used(card, note):
    kernel = asking_kernel(card)
    if card.device()["unified"] or not kernel.eval("hasattr(pynvml.nvmlLib, 'nvmlDeviceGetMemoryInfo_v2')"):
        pytest.skip("this driver or card reports no reserve")
    kernel.ok("""
free, total, size = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t()
check(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) or cuda.cuDeviceTotalMem_v2(ctypes.byref(size), 0))
v1, v2 = pynvml.nvmlDeviceGetMemoryInfo(handle), pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
""")
    cuda_free, cuda_total, size = kernel.eval("[it.value >> 20 for it in (free, total, size)]")
    total, reserved, used, free = kernel.eval("[it >> 20 for it in (v2.total, v2.reserved, v2.used, v2.free)]")
    note("MiB", f"{total} by NVML, {cuda_total} by CUDA, {reserved} reserved ({RESERVED_MIB} in the simulator)")
    assert reserved > 0
    assert cuda_total == size == pytest.approx(total - reserved, abs=2)
    assert kernel.eval("[v1.total >> 20, v1.used >> 20]") == pytest.approx([total, used + reserved], abs=2)
    assert cuda_free == pytest.approx(free, abs=DRIFT_MIB)


def test_what_is_free_can_be_allocated_in_one_piece_and_the_reserve_cannot(card):
    if card.device()["unified"]:
        pytest.skip("this would take all of the machine's RAM")
    kernel = card.filler(leaving_mib=2 * DRIFT_MIB)
    assert "CUDA_ERROR_OUT_OF_MEMORY" in kernel.run(f"hold({4 * DRIFT_MIB})").text


def test_cuda_and_nvml_give_one_compute_capability(card, note):
    kernel = asking_kernel(card)
    kernel.ok("""
major, minor = ctypes.c_int(), ctypes.c_int()
check(cuda.cuDeviceGetAttribute(ctypes.byref(major), 75, 0) or cuda.cuDeviceGetAttribute(ctypes.byref(minor), 76, 0))
""")
    capability = kernel.eval("f'{major.value}.{minor.value}'")
    note("CUDA's", capability)
    assert card.device()["compute_capability"] == capability


@pytest.mark.parametrize("order", ["FASTEST_FIRST", "PCI_BUS_ID"])
def test_cuda_orders_cards_as_nbgpu_expects(card, note, order):
    devices = [Device.from_json(device) for device in status(card)["devices"]]
    if len(devices) < 2:
        pytest.skip("there is one card")
    variables = {**card.env, "CUDA_DEVICE_ORDER": order}
    expected = visible_devices(devices, variables)
    note("expected", ", ".join(f"GPU {device.index} ({device.name})" for device in expected))
    assert cuda_uuids(card, variables) == [device.uuid[4:] for device in expected]


def test_a_killed_process_gives_everything_back(card):
    before = card.device()["used_bytes"]
    kernel = probing_kernel(card, holding_mib=512)
    assert card.device()["used_bytes"] >= before + 512 * MIB
    os.kill(kernel.pid, signal.SIGKILL)
    wait_for(lambda: card.device()["used_bytes"] < before + 64 * MIB, "the memory to come back", timeout=30)


def test_a_forked_child_keeps_its_dead_parents_memory_in_use_and_is_not_listed(card):
    before = card.device()["used_bytes"]
    kernel = probing_kernel(card, holding_mib=512)
    kernel.ok("import time\nchild = os.fork()\nif child == 0:\n    time.sleep(600)\n    os._exit(0)")
    child = processes.identify(kernel.eval("child"))
    card.cleanup.callback(processes.send_signal, child, signal.SIGKILL)
    os.kill(kernel.pid, signal.SIGKILL)
    wait_for(lambda: not kernel.manager.is_alive())
    assert card.device()["used_bytes"] >= before + 512 * MIB
    assert (card.smi_mib(kernel.pid), card.smi_mib(child.pid)) == (None, None)
    processes.send_signal(child, signal.SIGKILL)
    wait_for(lambda: card.device()["used_bytes"] < before + 64 * MIB, "the memory to come back", timeout=30)


def test_a_forked_child_can_use_nvml_but_not_cuda(card):
    kernel = probing_kernel(card, holding_mib=2)
    kernel.ok(f"{IMPORT_CUDA}\n{FORK}")
    cards = kernel.eval("len(read_gpus(timeout=60).devices)")
    assert kernel.eval("in_fork(lambda: len(read_gpus(timeout=60).devices))") == str(cards)
    assert kernel.eval("in_fork(lambda: cuda.cuInit(0))") == str(NOT_INITIALIZED)


def test_a_request_beyond_the_card_fails_and_the_context_lives_on(card):
    kernel = probing_kernel(card, holding_mib=2)
    assert "CUDA_ERROR_OUT_OF_MEMORY" in kernel.run("hold(1 << 22)").text
    kernel.ok("hold(2)")


def test_cuda_says_when_it_has_not_started_and_reads_its_variable_only_once(card):
    idle = card.used_mib()
    kernel = probing_kernel(card)
    kernel.ok(IMPORT_CUDA)
    assert kernel.eval("cuda.cuDeviceGetCount(ctypes.byref(count))") == NOT_INITIALIZED
    kernel.ok("cuda.cuInit(0); os.environ['CUDA_VISIBLE_DEVICES'] = ''; cuda.cuInit(0)")
    assert kernel.eval("[cuda.cuDeviceGetCount(ctypes.byref(count)), count.value]") == [0, len(card.cuda_uuids)]
    assert card.smi_mib(kernel.pid) is None  # starting CUDA makes no context
    assert card.used_mib() - idle < DRIFT_MIB


def test_hiding_every_card_affects_cuda_and_not_nvml(card):
    kernel = probing_kernel(card, env={"CUDA_VISIBLE_DEVICES": ""})
    kernel.ok(IMPORT_CUDA)
    assert kernel.eval("cuda.cuInit(0)") == NO_DEVICE
    assert kernel.eval("len(read_gpus(timeout=60).devices)") == len(status(card)["devices"])


@pytest.mark.parametrize("pattern", ["{i}", "{i},{i}", "{i},-1", "-1,{i}", "{i}abc", "{uuid}", "{start}", "{i},{uuid}"])
def test_cuda_reads_its_variable_as_nbgpu_does(card, pattern):
    own = card.device()
    listed = pattern.format(i=own["index"], uuid=own["uuid"], start=own["uuid"][:12])
    variables = {"CUDA_VISIBLE_DEVICES": listed, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    devices = [Device.from_json(device) for device in status(card)["devices"]]
    assert cuda_uuids(card, variables) == [device.uuid[4:] for device in visible_devices(devices, variables)]


def test_a_second_process_gets_error_46_in_exclusive_mode_only(card):
    probing_kernel(card, holding_mib=2)
    second = probing_kernel(card).run(f"{IMPORT_HOLD}; hold(2)")
    if card.device()["compute_mode"] == "exclusive":
        assert "(46)" in second.text
    else:
        assert second.status == "ok", second.text
