"""`%gpu_restore --gpu`: training goes on where it stopped.

The simulated card computes nothing, so numbers are compared on the CPU, and places and copied values on the card.
"""

import pytest

from support.keeping import added_kernel, notebook, restart, untrue


def test_the_global_generators_go_on_only_with_gpu_and_are_never_wound_back(kernel):
    draw = "[random.random(), np.random.rand()]"
    kernel.ok(f"import random; data = {draw}\n%gpu_keep")
    expected = kernel.eval(draw)
    kernel.ok("%reset -f\n%gpu_restore --gpu")
    assert kernel.eval(draw) == expected

    kernel.ok("%gpu_keep")
    expected = kernel.eval(draw)
    kernel.ok("%reset -f\n%gpu_restore\nrandom.random()\n%gpu_restore --gpu")
    assert [now == then for now, then in zip(kernel.eval(draw), expected)] == [False, True]


PYTORCH = """
import random, numpy as np, torch
from torch import nn

class Run:
    def __init__(self, device):
        self.device = device
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        self.model[3].weight = self.model[0].weight
        self.model.to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        is_new = hasattr(torch.amp, "GradScaler")
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2) if is_new and device == "cpu" else None
        self.order, self.steps = torch.Generator().manual_seed(3), 0

    def step(self):
        batch = torch.randn(8, 4)[torch.randperm(8, generator=self.order)] * random.random() + np.random.rand()
        loss = self.model(batch.to(self.device)).square().mean()
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        self.steps += 1
        if self.steps % 2 == 0:  # so an odd step leaves gradients that the next one adds to
            if self.scaler:
                self.scaler.step(self.optimizer); self.scaler.update()
            else:
                self.optimizer.step()
            self.optimizer.zero_grad(); self.schedule.step()
        return [loss.item(), self.scaler and self.scaler.get_scale(), self.schedule.get_last_lr()]

def places(run):
    state = [value for each in run.optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    weights = list(run.model.parameters())
    return [str(each.device) for each in (*weights, *(w.grad for w in weights), *run.model.buffers(), *state)]

on_host, on_card = Run("cpu"), Run("cuda:0")
for _ in range(3):
    on_host.step(); on_card.step()
on_card.model[0].bias.grad.copy_(torch.arange(4.0))
model, optimizer = on_card.model, on_card.optimizer
large = torch.arange(5_000_000, dtype=torch.int32).to("cuda:1")
tail, empty, never_there = large[-2:], torch.zeros(0).cuda(), torch.ones(2)
torch.cuda.manual_seed(77)
"""

ON_THEIR_CARDS = (
    "model[3].weight is model[0].weight is optimizer.param_groups[0]['params'][0]",
    "model[0].bias.grad.tolist() == [0, 1, 2, 3]",
    "str(large.device) == 'cuda:1' and tail.data_ptr() == large[-2:].data_ptr() and tail.tolist()[1] == 4_999_999",
    "empty.is_cuda and not never_there.is_cuda",
)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["torch", "torch-oldest"])
def test_pytorch_training_goes_on_with_the_same_numbers_on_the_same_cards(machine, release):
    kernel = notebook(machine, environment=release)
    kernel.ok(PYTORCH + "%gpu_keep")
    places, unbroken = kernel.eval("places(on_card)"), kernel.eval("[on_host.step() for _ in range(6)]")
    restart(kernel)
    said = kernel.ok("%gpu_restore --gpu").stdout

    assert "Back on the GPU: on_card, model, optimizer, large, tail, empty." in said
    assert "on the CPU" not in said
    assert kernel.eval("[on_host.step() for _ in range(6)]") == unbroken
    assert kernel.eval("places(on_card)") == places
    assert not untrue(kernel, *ON_THEIR_CARDS, "torch.cuda.initial_seed() == 77")
    kernel.ok("on_card.step()")


@pytest.mark.slow
def test_what_does_not_fit_stays_whole_in_ram_until_it_does(machine):
    kernel = notebook(machine, environment="torch")
    kernel.ok(
        "import torch\n"
        "small = torch.nn.Linear(2, 2).cuda()\n"
        "head = torch.arange(3).cuda(); data = [head, torch.ones(300 << 20, dtype=torch.uint8).cuda()]\n"
        "scaler = torch.amp.GradScaler('cpu'); weight = torch.ones(1, requires_grad=True)\n"
        "scaler.scale(weight.sum()).backward(); scaler.step(torch.optim.SGD([weight]))\n"
        "elsewhere = torch.arange(2).to('cuda:1')\n"
        "%gpu_keep"
    )
    kernel.manager.update_env(env={"CUDA_VISIBLE_DEVICES": "0"})
    restart(kernel)
    kernel.ok("%gpu_restore")
    assert machine.gpu.used_mib() == 0

    with machine.neighbour(7700) as neighbour:
        said = kernel.ok("%gpu_restore --gpu").stdout
        neighbour.kill()
    assert "Back on the GPU: small." in said
    assert "out of memory): head, data, elsewhere; once it can, run: %gpu_restore --gpu head data elsewhere" in said
    assert not untrue(kernel, "small.weight.is_cuda", "not head.is_cuda", "scaler.get_scale() == 65536")

    kernel.ok("%gpu_keep\n%reset -f\n%gpu_restore")  # what is kept again has not forgotten its card
    said = kernel.ok(said[said.rindex("%gpu_restore") :]).stdout
    assert "Back on the GPU: head, data." in said
    assert "): elsewhere; once it can" in said
    assert not untrue(kernel, "data[1].is_cuda and head.tolist() == [0, 1, 2]", "elsewhere.tolist() == [0, 1]")


KERAS = """
import keras, numpy as np, tensorflow as tf

x, y = np.arange(12, dtype="f4").reshape(4, 3), np.ones((4, 1), "f4")
def make(**options):
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(8), layers.Dropout(0.5), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)), "mse", **options)
    return model
def steps(count):
    with tf.device("/CPU:0"):
        noise = lambda: keras.random.normal((4, 3)) + tf.random.get_global_generator().normal(())
        return [float(on_host.train_on_batch(x + noise(), y)) for _ in range(count)]
with tf.device("/CPU:0"):
    on_host = make(jit_compile=False)
steps(2)

class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
    def call(self, x): return self.dense(x)
model, net = make(jit_compile=True), Net()
net.compile("sgd", "mse", jit_compile=False)
for each in (model, net):
    each.fit(x, y, verbose=0)
model.layers[2].bias.assign([3.0])
with tf.device("/GPU:1"):
    pair = (tf.identity(tf.constant([1.5])), tf.Variable([4.0]))
@tf.function
def put(value): pair[1].assign(value)
def places():
    variables = [v for each in (model, net, on_host) for v in (*each.weights, *each.optimizer.variables)]
    return [each.device for each in (*pair, *(variable.value for variable in variables))]
"""


@pytest.mark.slow
def test_keras_training_goes_on_with_the_same_numbers_on_the_same_cards(machine):
    kernel = added_kernel(machine, "tf2")
    kernel.ok(KERAS + "%gpu_keep")
    places, unbroken = kernel.eval("places()"), kernel.eval("steps(3)")
    restart(kernel)
    said = kernel.ok("%gpu_restore --gpu").stdout

    assert "on the CPU" not in said
    assert kernel.eval("steps(3)") == unbroken
    assert kernel.eval("places()") == places, said
    assert not untrue(kernel, "model.jit_compile and model.layers[2].bias.numpy() == 3", "pair[0].numpy() == 1.5")
    kernel.ok("model.fit(x, y, verbose=0); net.fit(x, y, verbose=0)")

    kernel.ok("%gpu_keep\n%reset -f\n%gpu_restore\nput(tf.constant([5.0]))\n%gpu_restore --gpu")
    assert kernel.eval("places()") == places
    assert kernel.eval("pair[1].numpy().tolist()") == [5]
    kernel.ok("put(tf.constant([6.0]))")
    assert kernel.eval("pair[1].numpy().tolist()") == [6]


HOLDERS = """
import collections, dataclasses, functools
State = collections.namedtuple("State", "count moments")
@dataclasses.dataclass(frozen=True)
class Frozen:
    held: object
class Slotted:
    __slots__ = ("held",)
    shared = array
def closure(held): return lambda: held
state, frozen, slotted = State(1, ({"w": array}, [array])), Frozen(array), Slotted()
slotted.held, queue, read, bound = array, collections.deque([array]), closure(array), functools.partial(print, array)
def default(held=array): return held
"""
HELD_EVERYWHERE = (
    "type(state) is State and state.moments[0]['w'] is state.moments[1][0] is frozen.held is slotted.held is array",
    "queue[0] is read() is default() is bound.args[0] is Slotted.shared is array",
)

JAX = """
import os, jax, numpy as np
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # the simulated cuFFT has no version
jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks for /dev/nvidia0
"""


@pytest.mark.slow
def test_jax_arrays_go_back_to_their_cards_wherever_they_are_held(machine):
    kernel = notebook(machine, environment="jax")
    kernel.ok(
        f"{JAX}array, second = jax.device_put(np.arange(3)), jax.device_put(np.ones(2), jax.devices()[1])\n"
        "across = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), 'rows'), jax.P('rows'))\n"
        f"sharded = jax.device_put(np.arange(4), across); del across\n{HOLDERS}%gpu_keep"
    )
    places = "[[str(each.sharding), each.committed, np.asarray(each).tolist()] for each in (array, second, sharded)]"
    before = kernel.eval(places)
    restart(kernel)
    said = kernel.ok(f"{JAX}%gpu_restore --gpu").stdout
    assert kernel.eval(places) == before, said
    assert not untrue(kernel, *HELD_EVERYWHERE)


@pytest.mark.slow
def test_cupy_arrays_are_cupy_arrays_again(machine):
    kernel = notebook(machine, environment="cupy")
    kernel.ok(f"import cupy, numpy as np\nwith cupy.cuda.Device(1): array = cupy.asarray(np.arange(3))\n{HOLDERS}")
    kernel.ok("%gpu_keep")
    restart(kernel)
    assert "%gpu_restore --gpu" in kernel.ok("%gpu_restore").stdout
    kernel.ok("%gpu_restore --gpu array")
    assert not untrue(kernel, "array.device.id == 1 and array.get().tolist() == [0, 1, 2]", *HELD_EVERYWHERE)
