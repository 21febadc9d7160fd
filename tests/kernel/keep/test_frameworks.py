"""Real frameworks' arrays and models on the simulated card, kept and restored in a new process."""

import re

import pytest

from support.keeping import added_kernel, notebook, restart, untrue


def keep_and_restore(kernel, arguments=""):
    said = kernel.ok(f"%gpu_keep {arguments}").stdout
    restart(kernel)
    said += kernel.ok("%gpu_restore").stdout
    assert "Could not be loaded" not in said
    return said


PYTORCH = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
    def forward(self, x):
        return self.second(torch.relu(self.first(x)))

model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

def train(device="cpu"):
    optimizer.zero_grad()
    model(torch.ones(2, 4, device=device)).sum().backward()
    optimizer.step(); schedule.step()

train()  # the simulated card computes nothing
expected = model.second.bias.tolist()
moment = optimizer.state[model.second.bias]["exp_avg"].tolist()
model.cuda(); optimizer.load_state_dict(optimizer.state_dict())
large = torch.arange(5_000_000, dtype=torch.int32).cuda()
tail, half = large[-2:], torch.ones(2, dtype=torch.bfloat16).cuda()
sparse, empty = torch.eye(2).to_sparse(), torch.zeros(0).cuda()
loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
batches = iter(loader)
normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)); normed_output = normed(torch.ones(2))
traced = torch.jit.trace(nn.Linear(2, 2), torch.ones(2))
"""


@pytest.mark.slow
def test_a_pytorch_model_comes_back_on_the_host_still_tied_to_its_optimiser(machine):
    kernel = notebook(machine, environment="torch")
    kernel.ok(PYTORCH)
    assert kernel.eval("optimizer.state[model.second.bias]['exp_avg'].is_cuda")
    assert "would be lost: traced (a TorchScript module" in kernel.run("%gpu_restart --keep").stderr
    said = keep_and_restore(kernel, "--force")

    assert "batches (a DataLoader's iterator)" in said
    assert machine.gpu.used_mib() == 0
    assert not untrue(
        kernel,
        "isinstance(model, Net) and model.second.bias.tolist() == expected and not model.second.bias.is_cuda",
        "model.second.weight is model.first.weight is optimizer.param_groups[0]['params'][0]",
        "optimizer.state[model.second.bias]['exp_avg'].tolist() == moment and schedule.optimizer is optimizer",
        "torch.equal(large, torch.arange(5_000_000, dtype=torch.int32)) and tail.data_ptr() == large[-2:].data_ptr()",
        "half.dtype == torch.bfloat16 and half.tolist() == [1, 1] and empty.shape == (0,)",
        "len(list(loader)) == 4 and torch.equal(normed(torch.ones(2)), normed_output)",
        "sparse.to_dense().tolist() == [[1, 0], [0, 1]]",
        "train() or model.second.bias.tolist() != expected and optimizer.param_groups[0]['lr'] == 0.025",
    )
    assert "optimizer.load_state_dict(optimizer.state_dict())" in said
    kernel.ok("model.cuda(); optimizer.load_state_dict(optimizer.state_dict()); train('cuda')")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["colab", "torch-oldest"])
def test_older_pytorch_releases_keep_models_views_and_ties(machine, release):
    kernel = notebook(machine, environment=release)
    kernel.ok(PYTORCH[: PYTORCH.index("normed =")])
    keep_and_restore(kernel)
    assert not untrue(
        kernel,
        "model.second.bias.tolist() == expected and not model.second.bias.is_cuda",
        "model.second.weight is model.first.weight is optimizer.param_groups[0]['params'][0]",
        "torch.equal(large, torch.arange(5_000_000, dtype=torch.int32)) and tail.data_ptr() == large[-2:].data_ptr()",
        "half.tolist() == [1, 1] and empty.shape == (0,) and len(list(loader)) == 4",
    )


KERAS = """
import keras, numpy as np, tensorflow as tf

class Double(keras.layers.Layer):
    def call(self, x):
        return x * 2

def own_loss(truth, guess):
    return keras.ops.mean(keras.ops.square(truth - guess))

x, y = np.ones((4, 3), "f4"), np.ones((4, 1), "f4")
optimizer = keras.optimizers.Adam(0.25)
inputs, head = keras.Input((3,)), keras.layers.Dense(1)
model = keras.Model(inputs, head(Double()(inputs)))
model.compile(optimizer, own_loss)
history = model.fit(x, y, verbose=0)
model.set_weights([np.full((3, 1), 3, "f4"), np.ones(1, "f4")])  # the simulated card computes nothing
optimizer.variables[2].assign(np.full((3, 1), 7, "f4"))

by_hand = keras.optimizers.SGD(momentum=0.5)
by_hand.build(model.trainable_variables)
by_hand.variables[2].assign(np.full((3, 1), 5, "f4"))

with tf.device("/GPU:0"):
    tensor, weight = tf.identity(tf.constant([[1.5, 2.5]])), tf.Variable([4.0], name="w", trainable=False)
words, ragged = tf.constant(["a", "bc"]), tf.ragged.constant([[1], [2, 3]])
pipeline = tf.data.Dataset.from_tensor_slices(x)

with_lambda = [keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda t: tf.reshape(t, (-1, 1)))])]
@tf.function(reduce_retracing=True)
def step(t): return t
step(tensor)

class Block(keras.layers.Layer):
    def __init__(self, units):
        super().__init__()
        self._dense, self.gain = keras.layers.Dense(units), self.add_weight((), "ones", regularizer="l2")
    def call(self, x): return self._dense(x) * self.gain
class Net(keras.Model):
    def __init__(self, first, rate=0.5):
        super().__init__()
        self.rate, self.blocks = rate, [first, Block(1)]
    def call(self, x): return self.blocks[1](self.blocks[0](x))
first = Block(2)
net = Net(first, rate=0.125)
net.compile(keras.optimizers.SGD(momentum=0.5), own_loss, metrics=["mae"], jit_compile=False)
net.fit(x, y, verbose=0)
net.set_weights([np.full(weight.shape, place, "f4") for place, weight in enumerate(net.weights)])
"""

UNLOADABLE = """
class Odd(keras.Model):
    def __init__(self, helper):
        super().__init__()
    def get_config(self):
        return {}
odd = Odd(object())
"""


@pytest.mark.slow
def test_tensorflow_2_tensors_and_a_keras_model_come_back_on_the_host(machine):
    kernel = added_kernel(machine, "tf2")
    kernel.ok(KERAS)
    assert not untrue(kernel, "'GPU' in tensor.device", "'GPU' in head.kernel.value.device")
    kernel.ok(UNLOADABLE)
    assert "odd (a Keras model that Keras cannot load again" in kernel.run("%gpu_restart --keep").stderr
    kernel.ok("del odd; import random; random.seed(1); random.random(); random.seed(1)\n%gpu_keep")
    assert kernel.eval("random.random() == random.Random(1).random()")
    said = keep_and_restore(kernel)

    assert "inputs (a symbolic Keras tensor); pipeline (a tf.data pipeline)." in said
    assert not untrue(
        kernel,
        "'CPU' in tensor.device and tensor.numpy().tolist() == [[1.5, 2.5]]",
        "'CPU' in weight.device and weight.numpy() == 4 and weight.name == 'w:0' and not weight.trainable",
        "words.numpy().tolist() == [b'a', b'bc'] and ragged.to_list() == [[1], [2, 3]]",
        "'CPU' in head.kernel.value.device and head.get_weights()[0].tolist() == [[3], [3], [3]]",
        "model.optimizer is optimizer and model.layers[2] is head and isinstance(model.layers[1], Double)",
        "optimizer.variables[2].numpy().tolist() == [[7], [7], [7]] and history.model is model",
        "by_hand.variables[2].numpy()[0] == 5 and by_hand._trainable_variables[0] is head.kernel",
        "with_lambda[0](x).shape == (12, 1) and step(tensor).shape == (1, 2) and step._reduce_retracing",
        "isinstance(net, Net) and net.rate == 0.125 and net.blocks[0] is first and first.gain.regularizer",
        "[float(weights.max()) for weights in net.get_weights()] == [0, 1, 2, 3, 4, 5]",
        "list(map(id, net.optimizer._trainable_variables)) == list(map(id, net.trainable_variables))",
    )
    kernel.ok("model.fit(x, y, verbose=0)")
    assert kernel.eval("sorted(net.fit(x, y, verbose=0).history)") == ["loss", "mae"]
    kernel.ok("new = Net(Block(2)); new(x)\n" + re.search("weights of net .* run: (.*)", said)[1])
    kernel.ok(re.search("weights of model .* run: (.*)", said)[1])
    assert kernel.eval("'GPU' in model.weights[0].value.device")


TENSORFLOW_1 = """
import numpy as np, tensorflow as tf
session, one = tf.Session(), tf.constant(1)
data = np.ones(128 << 20, "u1"); view = data[:4]
results = {"loss": [0.5], "data": data}
def total(): return int(view.sum())
class Own: pass
own = Own()
model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(1,))])
"""


def test_python_37_without_cloudpickle_keeps_plain_data_and_lists_the_rest(machine):
    kernel = added_kernel(machine, "tf1")
    kernel.ok(TENSORFLOW_1)
    assert kernel.eval("__import__('importlib').util.find_spec('cloudpickle') is None")
    assert "would be lost: model (" in kernel.run("%gpu_restart --keep").stderr

    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) >> 10"
    before = kernel.eval(peak)
    kernel.ok("del model\n%gpu_keep")
    assert kernel.eval(peak) - before < 32

    said = keep_and_restore(kernel)
    assert "session (a TensorFlow session" in said
    assert "Own, own (the notebook's own classes need cloudpickle" in said
    assert not untrue(kernel, "results['data'] is data and total() == 4", "tf.__version__ == '1.13.1'")


JAX = """
import os, jax, jax.numpy as jnp, numpy as np
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # the simulated cuFFT has no version
jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks for /dev/nvidia0
jax.config.update("jax_enable_x64", True)
parameters = {"w": jax.device_put(np.array([1 + 2.0 ** -40])), "b": jax.device_put(np.ones(2, jnp.bfloat16))}
weights = parameters["w"]
with jax.default_device(jax.devices("cpu")[0]):
    key = jax.random.key(7)
"""


@pytest.mark.slow
def test_jax_arrays_come_back_on_the_host_with_all_their_bits(machine):
    kernel = notebook(machine, environment="jax")
    kernel.ok(JAX)
    assert kernel.eval("weights.device.platform") == "gpu"
    keep_and_restore(kernel)
    assert not untrue(
        kernel,
        "weights is parameters['w'] and weights.device.platform == 'cpu' and not weights.committed",
        "np.asarray(weights).tolist() == [1 + 2.0 ** -40] and parameters['b'].dtype == jnp.bfloat16",
        "np.asarray(jax.random.key_data(key)).tolist() == [0, 7]",
    )


ON_THE_CARD = {
    "jax": f"{JAX}def moved(array): return jax.device_put(array).block_until_ready()",
    "tf2": "import numpy as np, tensorflow as tf\ndef moved(array): return tf.identity(tf.constant(array))",
}


@pytest.mark.slow
@pytest.mark.parametrize("environment", ON_THE_CARD)
def test_keeping_leaves_no_copy_in_ram(machine, environment):
    """Both frameworks hold on to the host's copy of an array that has once been read."""
    kernel = notebook(machine, environment=environment)
    kernel.ok(f"{ON_THE_CARD[environment]}\narrays = [moved(np.ones(10 << 20, 'f4')) for _ in range(8)]")
    ram = "int(open('/proc/self/status').read().split('VmRSS:')[1].split()[0]) >> 10"
    before = kernel.eval(ram)
    kernel.ok("%gpu_keep arrays")
    assert kernel.eval(ram) - before < 160


@pytest.mark.slow
def test_cupy_arrays_come_back_as_numpy_arrays(machine):
    kernel = notebook(machine, environment="cupy")
    kernel.ok("import cupy, numpy as np\narray = cupy.asarray(np.arange(3e6).reshape(3, -1)); both = [array, array]")
    assert "cupy.asarray" in keep_and_restore(kernel)
    assert machine.gpu.used_mib() == 0
    assert not untrue(kernel, "both[0] is both[1] is array", "(array == np.arange(3e6).reshape(3, -1)).all()")
