import shutil

import pytest

from support.keeping import IMPORTS, TRIPWIRE_MODULE, notebook, shelf


@pytest.fixture(scope="module")
def lasting_kernel(shared_machine):
    (shared_machine.work / "tripwire.py").write_text(TRIPWIRE_MODULE)
    return notebook(shared_machine)


@pytest.fixture
def kernel(lasting_kernel, shared_machine):
    """With nothing kept and no variables. Where the process does not matter, `%reset` stands for a restart."""
    shutil.rmtree(shelf(shared_machine), ignore_errors=True)
    (shared_machine.work / "armed").unlink(missing_ok=True)
    lasting_kernel.ok("%reset -f")
    lasting_kernel.ok(IMPORTS)
    return lasting_kernel
