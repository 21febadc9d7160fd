"""Unlike pieces of PyTorch work, each as a cell, on which estimates are compared with the run itself."""

import re

PLAIN_PRELUDE = "import torch\nfrom torch import nn\nimport torch.nn.functional as F"
PRELUDE = f"{PLAIN_PRELUDE}\nimport torchvision, transformers\ntransformers.logging.set_verbosity_error()"
_TRAIN = """
model = {model}.cuda()
optimizer = torch.optim.{optimiser}(model.parameters(), lr=1e-3)
for step in range({steps}):
    x = {batch}
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled={mixed}):
        loss = {loss}
    loss.backward()
    optimizer.step()
    print(loss.item())
"""
_CLASSIFY = "F.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device='cuda'))"
_SQUARES = "model(x).square().mean()"


def _training(model, batch, loss, optimiser="AdamW", mixed=False, steps=3):
    return _TRAIN.format(model=model, batch=batch, loss=loss, optimiser=optimiser, mixed=mixed, steps=steps)


def vision(name, batch, optimiser="AdamW", side=224, **more):
    images = f"torch.randn({batch}, 3, {side}, {side}, device='cuda')"
    return _training(f"torchvision.models.{name}()", images, _CLASSIFY, optimiser, **more)


def _as_published(name, batch, optimiser):
    """By default, their loop clears the gradients just before the backward pass."""
    cell = vision(name, batch, optimiser, side=86).replace("    optimizer.zero_grad()\n", "")
    return cell.replace("    loss.backward()", "    optimizer.zero_grad()\n    loss.backward()")


def text(model, batch, length, **more):
    tokens = f"torch.zeros({batch}, {length}, dtype=torch.long, device='cuda')"
    return _training(model, tokens, "model(input_ids=x, labels=x).loss", **more)


GPT2 = "transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()"
SEVEN_BILLION = "transformers.LlamaForCausalLM(transformers.LlamaConfig())"
_SMALL_GPT2 = "transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, n_embd=512, n_head=8, vocab_size=8000))"
_BERT = "transformers.BertForMaskedLM(transformers.BertConfig(8000, 512, 4, 8, 2048))"
_LLAMA = "transformers.LlamaForCausalLM(transformers.LlamaConfig(8000, 512, 1408, 4, 8, 4))"
_LORA = (
    f"__import__('peft').get_peft_model({_LLAMA}, __import__('peft').LoraConfig(target_modules=['q_proj', 'v_proj']))"
)
_T5 = "transformers.T5ForConditionalGeneration(transformers.T5Config(8000, num_layers=2, decoder_start_token_id=0))"
_MLP = "nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(1024, 1024), nn.GELU(), nn.Dropout())))"
_ENCODER = "nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 4)"
_CONVOLUTIONS = (
    "nn.Sequential(nn.Conv2d(3, 64, 3), "
    "*(part for _ in range(6) for part in (nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU())))"
)
_INFERENCE = """
model = torchvision.models.resnet18().cuda().eval()
with torch.no_grad():
    for step in range(3):
        labels = model(torch.randn(128, 3, 224, 224, device="cuda")).argmax(1).cpu()
"""

WORK = {
    "MLP with dropout": _training(_MLP, "torch.randn(8192, 1024, device='cuda')", _SQUARES),
    "MLP, autocast": _training(_MLP, "torch.randn(8192, 1024, device='cuda')", _SQUARES, "SGD", mixed=True),
    "TransformerEncoder": _training(_ENCODER, "torch.randn(32, 256, 512, device='cuda')", _SQUARES, "Adam"),
    "Convolutions": _training(_CONVOLUTIONS, "torch.randn(24, 3, 96, 96, device='cuda')", _SQUARES, "SGD"),
    "ResNet-50": vision("resnet50", 32, "SGD"),
    "ResNet-18, inference": _INFERENCE,
    "MobileNetV3": vision("mobilenet_v3_large", 48, "RMSprop"),
    "ConvNeXt-Tiny": vision("convnext_tiny", 16),
    "DenseNet-121": vision("densenet121", 16, "Adam"),
    "GPT-2, small": text(_SMALL_GPT2, 16, 512),
    "GPT-2, small, autocast": text(_SMALL_GPT2, 16, 512, mixed=True),
    "BERT, small": text(_BERT, 32, 256),
    "Llama, small, autocast": text(_LLAMA, 16, 512, mixed=True),
    "Llama, small, LoRA": text(_LORA, 16, 512),
    "T5, small": text(_T5, 16, 256),
}
#: Peaks on an RTX 3060, in MiB, that the authors of xMem published (Stone-ResearchLife/xMem, MIT licence).
PUBLISHED = {
    "ConvNeXt-Tiny, AdamW, 300": (_as_published("convnext_tiny", 300, "AdamW"), 4622),
    "ConvNeXt-Tiny, Adam, 200": (_as_published("convnext_tiny", 200, "Adam"), 3308),
    "MnasNet, SGD, 700": (_as_published("mnasnet1_0", 700, "SGD"), 5654),
    "MobileNetV3-Large, Adagrad, 200": (_as_published("mobilenet_v3_large", 200, "Adagrad"), 1704),
}
AFRESH = """
model = optimizer = x = loss = None
__import__("gc").collect()
if torch.cuda.is_initialized():
    torch._C._cuda_clearCublasWorkspaces(); torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()
"""


def estimated_and_real(kernel, cell):
    """Both in bytes, from an empty allocator."""
    kernel.ok(AFRESH)
    estimate = kernel.ok(f"%%gpu_fit --json\n{cell}").json()
    assert estimate["fits"], estimate["problem"]
    kernel.ok(cell)
    return estimate["peak_bytes"], kernel.eval("torch.cuda.max_memory_reserved()")


def with_batch_variable(cell):
    return re.sub(r"(torch\.(?:randn|zeros)\()\d+", r"\1batch_size", cell, count=1)


KERAS_PRELUDE = "import numpy, keras, tensorflow as tf\nfrom keras import layers"
_KERAS = """
model = keras.Sequential([keras.Input({shape}), {layers}, layers.Dense(1)])
model.compile("{optimiser}", "mse", jit_compile=False)
x = numpy.zeros(({rows}, *{shape}), "float32"); y = x[..., :1]
model.{call}, batch_size={rows} // 2, verbose=0)
"""


def _keras(shape, layers, rows, call="fit(x, y", optimiser="adam"):
    return _KERAS.format(shape=shape, layers=layers, rows=rows, call=call, optimiser=optimiser)


_DENSE = "*(layers.Dense(1024, 'relu') for _ in range(9))"
_NORMED = "*(part for _ in range(4) for part in (layers.Dense(512), layers.{}(), layers.Activation('{}')))"
KERAS_WORK = {
    "Dense, fit": _keras((64,), _DENSE, 16384),
    "Dense, predict": _keras((64,), _DENSE, 32768, "predict(x"),
    "Wide, fit": _keras((64,), "*(layers.Dense(3072, 'tanh') for _ in range(4))", 256),
    "Dropout, fit": _keras(
        (64,), "*(part for _ in range(6) for part in (layers.Dense(512), layers.Dropout(0.2)))", 32768
    ),
    "Batch normalisation, fit": _keras((64,), _NORMED.format("BatchNormalization", "relu"), 32768, optimiser="sgd"),
    "Layer normalisation, fit": _keras((32, 64), _NORMED.format("LayerNormalization", "gelu"), 512),
}
