import json

import pytest

from support.browser import LABEXTENSION


def test_the_browser_downloads_at_most_120_kilobytes():
    sizes = [path.stat().st_size for path in (LABEXTENSION / "dist").rglob("*.js")]
    if not sizes:
        pytest.skip("the lab extension is not built")
    assert sum(sizes) <= 120_000


def test_the_lock_file_ties_no_package_to_a_registry():
    packages = json.loads((LABEXTENSION / "package-lock.json").read_text())["packages"]
    assert [name for name, package in packages.items() if "resolved" in package] == []
