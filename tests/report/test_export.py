"""JupyterLab's export to HTML sanitises, and shows as text each tag that it does not know."""

from nbconvert.filters.strings import clean_html

from support.kernel import IMPORT_HOLD


def test_no_output_shows_its_tags_in_an_export(machine):
    kernel = machine.kernel()
    cells = (f"{IMPORT_HOLD}; hold(914); hold(9000)", "%gpu_status", "%gpu_history", "%%gpu_fit\nx = 1")
    pages = [next(it["text/html"] for it in kernel.run(cell).displays if "text/html" in it) for cell in cells]
    assert [clean_html(page).count("&lt;") for page in pages] == [page.count("&lt;") for page in pages]
