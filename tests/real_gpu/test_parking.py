"""`%gpu_park` on a card that really computes. A failure here is a fault of nbgpu."""

import pytest

from support.installed_frameworks import FRAMEWORKS, release_of
from support.real_card import DRIFT_MIB

pytestmark = pytest.mark.real_gpu


def test_a_parked_kernel_keeps_only_its_context_and_wakes_with_the_same_numbers(card, note):
    note("PyTorch", release_of(FRAMEWORKS[0], card))
    kernel = card.kernel()
    kernel.ok("""
import torch
model = torch.nn.Linear(3072, 3072).cuda()
optimizer = torch.optim.Adam(model.parameters())
def step(): model(torch.ones(8, 3072).cuda()).square().sum().backward(); optimizer.step()
step()
before = model.weight.detach().cpu()""")
    used, pool = card.used_mib(), kernel.eval("torch.cuda.memory_reserved() >> 20")
    note("said", kernel.ok("%gpu_park").stdout)
    assert used - card.used_mib() == pytest.approx(pool, abs=DRIFT_MIB)
    assert kernel.eval("torch.equal(before, model.weight.detach().cpu())")
    kernel.ok("step(); torch.cuda.synchronize()")
