"""`%%gpu_fit` for Keras on TensorFlow."""

import pytest

from support import fit_models
from support.fitting import fit, held_mib, keras_estimated_and_real, keras_kernel

pytestmark = pytest.mark.slow

MODEL = fit_models.KERAS_WORK["Dense, fit"].rpartition("model.fit")[0]


@pytest.fixture(scope="module")
def kernel(shared_machine):
    shared_machine.gpu.set_cards(1, mib=2048, reserved_mib=0)
    return keras_kernel(shared_machine)


def test_it_opens_no_context_and_its_largest_batch_then_runs_on_the_card(shared_machine, kernel):
    cell = """
x = numpy.zeros((2 * batch_size, 8, 16), "float32"); y = x[:, :, :1]
model = keras.Sequential([keras.Input((8, 16)), *(layers.Dense(512, "relu") for _ in range(8)), layers.Dense(1)])
model.compile("adam", "mse", jit_compile=False)
model.fit(x, y, batch_size=batch_size, verbose=0)"""
    estimate = fit(kernel, f"batch_size = 40_000{cell}", "--vary batch_size")
    assert (estimate["fits"], estimate["is_rough"], shared_machine.gpu.holders()) == (False, True, {})
    kernel.ok(f"batch_size = {estimate['largest']['batch_size']}{cell}")
    assert kernel.eval("tf.config.experimental.get_memory_info('GPU:0')['peak']") > 0.5 * estimate["room_bytes"]
    kernel.ok("del model, x, y")


@pytest.mark.parametrize("name", ["Dense, fit", "Dense, predict"])
def test_what_is_in_use_at_the_peak_is_roughly_that_of_the_run(kernel, name):
    estimated, real = keras_estimated_and_real(kernel, fit_models.KERAS_WORK[name])
    assert estimated == pytest.approx(real, rel=0.3)


def test_a_model_and_its_files_stay_as_they_were(shared_machine, kernel):
    kernel.ok(f"{MODEL}model.save('model.keras')")
    kernel.ok("first, rate = model.weights[1], model.optimizer; first.assign(numpy.arange(1024, dtype='float32'))")
    saved, state = (
        (shared_machine.work / "model.keras").read_bytes(),
        "[len(model.layers), model.trainable, model.optimizer is rate, rate.built]",
    )
    before, cell = (
        kernel.eval(state),
        """
model.add(layers.Dense(1)); model.compile("sgd", "mse"); model.set_weights([it + 1 for it in model.get_weights()])
history = model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(64).map(lambda a, b: (a, b)), epochs=1000)
model.trainable = False; model.save("model.keras"); model.save_weights("new.weights.h5")""",
    )
    bias = kernel.eval("first.numpy().tolist()")
    estimate = fit(kernel, cell)
    assert (estimate["fits"], held_mib(estimate, "weights") > 30) == (True, True), estimate
    assert (kernel.eval(state), kernel.eval("first.numpy().tolist()")) == (before, bias)
    assert [path.read_bytes() for path in shared_machine.work.iterdir()] == [saved]


def test_validation_counts_too(kernel):
    held_out = (
        "validation_data=(numpy.zeros((10**6, 64), 'float32'), numpy.zeros((10**6, 1))), validation_batch_size=10**6"
    )
    assert fit(kernel, f"{MODEL}model.fit(x, y, {held_out}).history['val_loss']")["fits"] is False


def test_a_model_larger_than_ram(kernel):
    model = "keras.Sequential([keras.Input((1 << 19,)), layers.Dense(1 << 19)])"
    estimate = fit(kernel, f"{model}.predict(numpy.zeros((2, 1 << 19)))")
    assert (estimate["fits"], int(held_mib(estimate, "weights")) >> 10) == (False, 1024)


@pytest.mark.parametrize("line", ["with tf.GradientTape(): model(x)", "model.train_on_batch(x, y)"])
def test_a_loop_of_ones_own_is_not_guessed_at(kernel, line):
    estimate = fit(kernel, f"{MODEL}{line}")
    assert (estimate["fits"], line in estimate["problem"]) == (None, True)
